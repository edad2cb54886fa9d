"""Two replica processes behind one address, the second three times slower."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.fleet import PACED
from sampler.api import GroupRequest, Sampling
from sampler.placement.files import read_profile, read_trace
from sampler_protos.channels import Endpoint, open_channel
from sampler_protos.codec import prompt_seed
from sampler_protos.errors import sampler_errors
from sampler_protos.v1 import sampler_pb2 as pb
from sampler_protos.v1 import weights_pb2
from sampler_protos.v1.sampler_pb2_grpc import SamplerStub
from sampler_protos.v1.weights_pb2_grpc import WeightsStub
from tests.checks import assert_top_follows, refused
from tests.engines import run, start_engine
from tests.episodes import cases as episodes
from tests.episodes.test_streams import follow
from tests.fleet import cases
from tests.fleet.cases import (
    assert_same_draws,
    assert_versions_hold,
    flat,
    in_order,
    new_prompts,
    prompts,
)
from tests.parallel.cases import cli
from tests.servers import Shared, is_gone, serve, wait_until, write_certificates
from tests.serving.conftest import wait_until_idle
from tests.serving.test_text import spanning_stop
from tests.serving.tokenizer import VOCAB_SIZE, byte_level_tokenizer
from tests.surface import describe
from tests.surface.compatibility import assert_kept
from tests.tiny import assert_same_routes, reference, reference_for, save_tiny, tiny_model
from tests.trainer_bridge.sync.cases import failing_halfway, stalled_sync
from trainer_bridge import SamplerClient

TOKEN = "correct-horse"
LONG = {"n": 2, "max_new_tokens": 80, "seed": 3, "ignore_eos": True, "routes": True}
ENDLESS = {**LONG, "max_new_tokens": 1500}


@contextmanager
def start_fleet(folder, plain=False):
    a = save_tiny(folder, "qwen3_moe", vocab_size=VOCAB_SIZE)
    b = tiny_model("qwen3_moe", 1, vocab_size=VOCAB_SIZE)
    tokenizer = byte_level_tokenizer()
    tokenizer.save_pretrained(folder)
    write_certificates(folder)
    flags = ["--replicas", 2, "--replica-timeout", 8, "--max-running", 8, "--kv-tokens", 16384]
    flags += [
        "--tls-cert",
        folder / "both.pem",
        "--tls-key",
        folder / "both.pem",
        "--metrics-port",
        0,
    ]
    env = {"STEP_MS": "10,30", "MOE_SAMPLER_TOKEN": TOKEN}
    access = {"token": TOKEN, "tls_ca": folder / "ca.pem"}
    with (
        serve(folder, *flags, "--drain-seconds", 0, command=PACED, env=env, plain=plain) as server,
        SamplerClient(server.address, **access) as client,
    ):
        yield SimpleNamespace(**locals())


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Shared(lambda: start_fleet(tmp_path_factory.mktemp("fleet"))) as shared:
        yield shared


@pytest.fixture
def as_started(shared):
    """Every replica still has the weights that it loaded from the checkpoint."""
    client = shared.get().client
    if client.last_sync or total(client, "restarts").any():
        shared.close()


@pytest.fixture
def fleet(shared):
    """Whole, idle, awake and on A, as version 0."""
    running = shared.get()
    running.client.wake()
    if (status := running.client.status()).weight_version or status.state != "serving":
        running.client.sync_weights(running.a, version=0, mode="abort")
    cases.wait_until_whole(running.client)
    wait_until_idle(running.client)
    return running


@pytest.fixture
def client(fleet):
    return fleet.client


def total(client, name):
    return np.array([getattr(replica, name) for replica in client.status().replicas])


def on_one_engine(fleet, rollouts, sampling):
    settings = {"n": 2, "max_new_tokens": len(rollouts[0].token_ids), "sampling": sampling}
    requests = [GroupRequest(prompt=r.prompt_ids, seed=r.seed, **settings) for r in rollouts[::2]]
    with start_engine(fleet.folder) as engine:
        return run(engine, *requests)


def test_rollouts_are_those_of_one_engine(as_started, fleet, client):
    rollouts = flat(client.generate(prompts(20), **LONG | {"max_new_tokens": 10}))
    assert [(r.prompt_index, r.sample_index) for r in rollouts] == list(np.ndindex(20, 2))
    assert [r.seed for r in rollouts[::2]] == [prompt_seed(3, index) for index in range(20)]
    assert_versions_hold(rollouts[::3], {0: fleet.a})
    assert "other weights" not in fleet.server.log
    pairs = zip(rollouts, on_one_engine(fleet, rollouts, Sampling()), strict=True)
    assert sum(r.token_ids != alone.token_ids.tolist() for r, alone in pairs) <= 1


def test_the_faster_replica_gets_more_and_the_metrics_say_why(fleet, client):
    before = total(client, "generated_tokens")
    client.generate(new_prompts(40), n=2, max_new_tokens=20, ignore_eos=True)
    wait_until_idle(client)
    fast, slow = total(client, "generated_tokens") - before
    assert fast > slow > 0
    metrics = fleet.server.metrics()
    assert metrics["replica_speed", "0"] > 1.1 * metrics["replica_speed", "1"]


def test_a_fleet_keeps_its_public_json_keys_and_metrics(fleet, client, monkeypatch):
    monkeypatch.setenv("MOE_SAMPLER_TOKEN", TOKEN)
    client.generate(prompts(2), max_new_tokens=1)
    wait_until(lambda: ("calls_total", "OK", "Generate") in fleet.server.metrics())
    assert_kept("fleet", describe.fleet(fleet.server, "--tls-ca", fleet.access["tls_ca"]))


def test_one_replica_is_traced_and_profiled_through_the_front_end(
    fleet, client, tmp_path, monkeypatch
):
    monkeypatch.setenv("MOE_SAMPLER_TOKEN", TOKEN)
    flags = "--tls-ca", fleet.access["tls_ca"], "--replica", 1, "--out", tmp_path / "out"
    stream = client.stream(new_prompts(8), **ENDLESS)
    try:
        assert cli(fleet.server, "trace", "--steps", 2, *flags) == 0
    finally:
        stream.abort()
    assert read_trace(tmp_path / "out").counts.shape == (2, 2, 8)
    assert cli(fleet.server, "profile", "--tokens", 2, "--seconds", 0.01, *flags) == 0
    assert [d.name for d in read_profile(tmp_path / "out").devices] == ["replica 1, rank 0 (cpu)"]


def test_a_straggler_moves_to_the_faster_replica_and_continues_unchanged(fleet, client):
    moved = total(client, "moved_rollouts")
    texts = ["a farmer", "counts", "seven goats", "then sells"]
    rollouts = flat(client.generate(texts, **LONG, top_k=50, top_logprobs=4, stop="never drawn"))
    assert (total(client, "moved_rollouts") - moved)[1] > 0
    assert rollouts[0].prompt_ids == fleet.tokenizer.encode("a farmer")
    pairs = zip(rollouts, on_one_engine(fleet, rollouts, Sampling(top_k=50)), strict=True)
    same = [(r, alone) for r, alone in pairs if r.token_ids == alone.token_ids.tolist()]
    assert len(same) >= 7
    for rollout, alone in same:
        assert rollout.text == fleet.tokenizer.decode(rollout.token_ids, skip_special_tokens=True)
        np.testing.assert_allclose(rollout.logprobs, alone.logprobs, atol=1e-4)
        assert np.array_equal(rollout.support_sizes, alone.support_sizes)
        assert_top_follows(rollout, fleet.a)
        assert_same_routes(rollout.routes, reference_for(rollout, fleet.a))


def test_episodes_stream_move_between_replicas_and_outlast_their_own_abort(fleet, client):
    first = flat(client.generate(new_prompts(4), **LONG | {"max_new_tokens": 3}))
    turns = [(rollout, "seven goats") for rollout in first]
    stream = client.stream_tokens(turns, max_new_tokens=60, ignore_eos=True)
    items = [next(stream)]
    stream.abort()
    partial = [rollout for rollout, _ in follow([*items, *stream])]
    assert {rollout.finish_reason for rollout in partial} == {"abort"}
    # This empties the caches, so that the slower replica gets turns even if it has lost all so far.
    client.sleep()
    client.wake()
    moved = total(client, "moved_rollouts")
    whole = client.resume(partial, max_new_tokens=80, ignore_eos=True)
    assert (total(client, "moved_rollouts") > moved).any()
    for before, episode in zip(first, whole, strict=True):
        assert episode.generated.sum() == 83
        episodes.assert_begins_with(episode, before)
        episodes.assert_follows(episode, fleet.a)
    for episode, score in zip(whole, client.score(whole, top_logprobs=2), strict=True):
        drawn = episode.generated
        np.testing.assert_allclose(score.logprobs[drawn], episode.logprobs[drawn], atol=2e-4)
        assert score.top_logprobs.shape == (len(drawn), 2)


def test_scores_match_transformers(fleet, client):
    sequences = [row[: 2 + index] for index, row in enumerate(prompts(40, 50))]
    scores = client.score(sequences, temperature=2)
    for sequence, score in zip(sequences[::7], scores[::7], strict=True):
        expected = reference(fleet.a, sequence, temperature=2)
        np.testing.assert_allclose(score.logprobs, expected.logprobs, atol=2e-4)
        assert_same_routes(score.routes, expected)
    forced = np.broadcast_to([0, 5], scores[9].routes.shape)
    assert (np.sort(client.score([sequences[9]], routes=[forced])[0].routes) == forced).all()


def test_a_bad_call_is_refused_whole_and_names_its_prompt(client):
    wait_until_idle(client)
    time.sleep(0.3)  # Until no status from before the last step is left.
    steps = client.status().steps
    for bad in [], [VOCAB_SIZE], [{"role": "nobody", "content": ""}]:
        with refused("INVALID_ARGUMENT", "prompt 30"):
            client.generate([*prompts(30), bad])
    with refused("INVALID_ARGUMENT", "sequence 30"):
        client.score([*prompts(30), [-1]])
    assert client.generate([]) == []
    assert not total(client, "rollouts").any() and client.status().steps == steps


def test_abort_returns_running_and_queued_rollouts_and_they_can_be_resumed(fleet, client):
    stream = client.stream(new_prompts(24), **ENDLESS)
    cases.wait_until_generating(client)
    with ThreadPoolExecutor() as pool:
        scoring = pool.submit(client.score, [[5, 6, 7]])
        wait_until(lambda: (now := client.status()).running + now.waiting == 49)
        assert client.status().queued_tokens == 48 * 1510 + 3
        assert client.abort() == 49
        with refused("ABORTED"):
            scoring.result()
    rollouts = in_order(stream)
    assert len(rollouts) == 48 and {rollout.finish_reason for rollout in rollouts} == {"abort"}
    assert all(len(r.routes) == 9 + len(r.token_ids) for r in rollouts)
    partial = [max(rollouts, key=lambda r: len(r.token_ids)), rollouts[-1]]
    assert partial[0].token_ids and not partial[1].token_ids
    limits = [len(rollout.token_ids) + 5 for rollout in partial]
    whole = client.resume(partial, max_new_tokens=limits, ignore_eos=True)
    assert [len(rollout.token_ids) for rollout in whole] == limits
    assert_versions_hold(whole, {0: fleet.a})


def test_an_abort_that_crosses_the_end_of_a_call_harms_nothing(client):
    one_token, restarts = {"max_new_tokens": 1, "ignore_eos": True}, total(client, "restarts")
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(client.generate, prompts(2), **one_token) for _ in range(100)]
        while not calls[-1].done():
            client.abort()
            time.sleep(0.02)
    reasons = {rollout.finish_reason for call in calls for rollout in flat(call.result())}
    assert reasons <= {"length", "abort"} and (total(client, "restarts") == restarts).all()


def test_a_cancelled_call_frees_every_replica(client):
    with refused("DEADLINE_EXCEEDED"):
        client.generate(prompts(40), **ENDLESS, timeout=0.5)
    wait_until_idle(client)
    assert not total(client, "rollouts").any()


def test_a_checkpoint_that_was_overwritten_does_not_serve_as_version_0(as_started, fleet, client):
    """After a sync, a new replica would copy the weights whatever the checkpoint held."""
    fleet.b.save_pretrained(fleet.folder)
    try:
        restarts = total(client, "restarts")
        cases.replica_process(fleet.server, 0).kill()
        wait_until(lambda: total(client, "restarts")[0] > restarts[0])
        cases.wait_until_whole(client)
    finally:
        fleet.a.save_pretrained(fleet.folder)
    before = total(client, "generated_tokens")
    assert_versions_hold(flat(client.generate(new_prompts(20), max_new_tokens=2)), {0: fleet.a})
    wait_until(lambda: (total(client, "generated_tokens") > before).all())
    assert "Replica 0 loaded other weights" in fleet.server.log


@pytest.mark.parametrize("staging", ["host", "kv_pool"])
def test_a_sync_waits_for_queued_rollouts_too_and_then_none_is_stale(fleet, client, staging):
    stream = client.stream(new_prompts(20), **LONG | {"max_new_tokens": 10})
    cases.wait_until_generating(client, [1])
    preemptions = client.status().preemptions
    assert client.sync_weights(fleet.b, staging=staging) == 1
    assert client.last_sync.staging == staging
    earlier, later = in_order(stream), flat(client.generate(prompts(20), max_new_tokens=2))
    assert [r.versions.tolist() for r in earlier] == [[0] * 10] * 40
    assert {int(r.versions[0]) for r in later} == {1}
    wait_until_idle(client)
    assert client.status().preemptions == preemptions
    assert_versions_hold(earlier[::5] + later, {0: fleet.a, 1: fleet.b})


def test_rollouts_go_on_through_a_sync_in_flight_or_end_with_it(fleet, client):
    stream = client.stream(new_prompts(8), **ENDLESS)
    cases.wait_until_generating(client)
    client.sync_weights(fleet.b, mode="in_flight")
    time.sleep(0.3)  # Until no status from before the sync is left.
    cases.wait_until_generating(client)
    client.sync_weights(fleet.a, mode="abort")
    rollouts = in_order(stream)
    assert {rollout.finish_reason for rollout in rollouts} == {"abort"}
    assert {tuple(np.unique(rollout.versions)) for rollout in rollouts} >= {(0, 1)}
    assert_versions_hold(rollouts, {0: fleet.a, 1: fleet.b})


def test_a_failed_sync_changes_no_replica(fleet, client):
    with pytest.raises(OSError):
        client.sync_weights(failing_halfway(fleet.b), bucket_bytes=4096)
    with refused("INVALID_ARGUMENT", "missing tensors: model.embed"):
        client.sync_weights(iter(list(fleet.b.state_dict().items())[1:]))
    with stalled_sync(client, fleet.b, lease=0.5, staging="kv_pool") as sync:
        rollouts = flat(client.generate(prompts(20), max_new_tokens=2))
    with refused("DEADLINE_EXCEEDED", "lease"):
        sync.result()
    assert_versions_hold(rollouts, {0: fleet.a})

    with pytest.raises(OSError):
        client.sync_weights(failing_halfway(fleet.b), bucket_bytes=4096, staging="in_place")
    with refused("FAILED_PRECONDITION", "sync_weights"):
        client.generate([[5]])
    assert client.sync_weights(fleet.b) == 1
    assert_versions_hold(flat(client.generate(prompts(20), max_new_tokens=2)), {1: fleet.b})


def test_foreign_or_broken_weights_never_serve_an_exclusive_client(fleet, client):
    with SamplerClient(fleet.server.address, exclusive=True, **fleet.access) as own:
        version = own.sync_weights(fleet.b)
        state = fleet.a.state_dict() | {"model.norm.weight": torch.full((64,), torch.nan)}
        with refused("INVALID_ARGUMENT", "model.norm.weight holds NaN"):
            client.sync_weights(iter(state.items()))
        assert_versions_hold(flat(own.generate(prompts(8), max_new_tokens=2)), {version: fleet.b})
        client.sync_weights(fleet.a)
        with refused("FAILED_PRECONDITION", "another client has synced"):
            own.generate(prompts(8))


def test_a_stop_string_ends_a_rollout_where_one_engine_would(fleet, client):
    settings = {"seed": 3, "ignore_eos": True, "routes": True}
    [[whole]] = client.generate(["sheep"], max_new_tokens=30, **settings)
    stop, end = spanning_stop(fleet.tokenizer, whole.token_ids)
    before = client.status().generated_tokens
    [[rollout]] = client.generate(["sheep"], max_new_tokens=1500, stop=stop, **settings)
    assert (rollout.token_ids, rollout.finish_reason) == (whole.token_ids[:end], "stop")
    assert_versions_hold([rollout], {0: fleet.a})
    assert client.status().generated_tokens - before < 1000


def test_malformed_updates_and_an_old_clients_nccl_are_refused(fleet):
    roots = fleet.access["tls_ca"].read_bytes()
    endpoint = Endpoint(
        address=fleet.server.address, token=TOKEN, tls=True, root_certificates=roots
    )
    restarts = total(fleet.client, "restarts").sum()
    begin = weights_pb2.UpdateRequest(begin={}).SerializeToString()
    with open_channel(endpoint) as channel:
        update = channel.stream_stream("/moe_sampler.v1.Weights/Update")
        for messages in [], [b"\xff"], [b""], [begin], [begin, begin], [begin, b"\xff"]:
            with refused("INVALID_ARGUMENT"), sampler_errors():
                list(update(iter(messages), timeout=60))
        nccl = weights_pb2.UpdateRequest(begin={"nccl": {"size": 16}})
        with refused("ABORTED", "too old to send a fleet"), sampler_errors():
            list(WeightsStub(channel).Update(iter([nccl]), timeout=60))
    assert fleet.client.status().state == "serving"
    assert total(fleet.client, "restarts").sum() == restarts


def test_all_replicas_sleep_and_wake(fleet, client):
    client.sleep()
    assert client.status().state == "asleep"
    with refused("FAILED_PRECONDITION", "asleep"):
        client.score([[5, 6]])
    client.sync_weights(fleet.b)
    client.wake()
    assert_versions_hold(flat(client.generate(prompts(20), max_new_tokens=2)), {1: fleet.b})
    client.sleep(deep=True)
    client.wake()
    assert client.status().state == "needs_weights"
    client.sync_weights(fleet.a)
    assert_versions_hold(flat(client.generate(prompts(20), max_new_tokens=2)), {2: fleet.a})


def test_a_replica_speaks_only_tls_and_has_neither_the_operators_token_nor_key(fleet):
    roots = fleet.access["tls_ca"].read_bytes()
    for index, tls in np.ndindex(2, 2):
        address = cases.replica_address(fleet.server, index)
        assert address.startswith("127.0.0.1:")
        endpoint = Endpoint(address=address, token=TOKEN, tls=bool(tls), root_certificates=roots)
        with open_channel(endpoint) as channel, refused("UNAVAILABLE"), sampler_errors():
            SamplerStub(channel).Status(pb.StatusRequest(), timeout=30)
    with refused("UNAUTHENTICATED"):
        SamplerClient(fleet.server.address, **fleet.access | {"token": "wrong"})


def test_a_hung_replicas_work_is_redone_and_it_rejoins_at_the_current_version(fleet, client):
    assert client.sync_weights(fleet.b, version=7, delta=True) == 7
    expected = flat(client.generate(prompts(4), **LONG))
    stream = client.stream(prompts(4), **LONG)
    cases.wait_until_generating(client, [0])
    hung, restarts = cases.replica_process(fleet.server, 0), total(client, "restarts")
    hung.suspend()
    rollouts = in_order(stream)
    assert_same_draws(rollouts, expected)
    assert_versions_hold(rollouts, {7: fleet.b})
    cases.wait_until_whole(client)
    assert is_gone(hung) and (total(client, "restarts") - restarts).tolist() == [1, 0]

    before = total(client, "generated_tokens")
    assert_versions_hold(flat(client.generate(new_prompts(20), max_new_tokens=2)), {7: fleet.b})
    wait_until(lambda: (total(client, "generated_tokens") > before).all())
    assert client.sync_weights(fleet.b, delta=True) == 8 and client.last_sync.delta


@pytest.mark.parametrize("plain", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sync_outlives_a_replica_and_sigterm_leaves_no_child(shared, request, tmp_path, plain):
    request.addfinalizer(shared.close)
    fleet = (
        shared.enter_context(start_fleet(tmp_path, plain))
        if plain
        else request.getfixturevalue("fleet")
    )
    client, second = fleet.client, cases.replica_process(fleet.server, 1)
    with stalled_sync(client, fleet.b) as sync:
        second.kill()
    assert sync.result() == 1
    stream = client.stream(prompts(12), **ENDLESS)
    cases.wait_until_generating(client, [0])
    children = wait_until(lambda: len(both := fleet.server.children()) == 2 and both)
    fleet.server.process.terminate()
    rollouts = in_order(stream)
    assert [rollout.finish_reason for rollout in rollouts] == ["abort"] * 24
    assert_versions_hold([rollout for rollout in rollouts if rollout.token_ids], {1: fleet.b})
    assert fleet.server.process.wait(60) == 0
    assert all(map(is_gone, children))
    assert "Traceback" not in fleet.server.log
