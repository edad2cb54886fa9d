"""One server of three real ranks, on a model with a shared expert and a dense layer."""

import copy
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from sampler.cli.main import main
from sampler.placement.files import read_profile, read_trace
from sampler_protos.channels import Endpoint, open_channel
from sampler_protos.errors import sampler_errors
from sampler_protos.v1 import placement_pb2 as pb
from sampler_protos.v1 import weights_pb2
from sampler_protos.v1.placement_pb2_grpc import PlacementStub
from sampler_protos.v1.weights_pb2_grpc import WeightsStub
from tests.checks import assert_all_follow, assert_top_follows, refused
from tests.parallel.cases import (
    PROMPTS,
    cli,
    generate,
    generating,
    live_plan,
    move,
    write_plan,
)
from tests.servers import Shared, patched, serve, wait_until, wait_until_gone
from tests.surface import describe
from tests.surface.compatibility import assert_kept
from tests.tiny import reference, save_tiny, tiny_model
from tests.trainer_bridge.sync.cases import failing_halfway, stalled_sync
from tests.trainer_bridge.sync.test_wire import transaction
from trainer_bridge import SamplerClient

FAMILY = "qwen2_moe"
UNEQUAL = [[1, 1, 2, 1, 1, 2], [2, 0, 0, 1, 0, 0]]  # Rank 0 has nothing in the first layer.
FULL_SWAP = [[2, 2, 1, 2, 2, 1], [0, 1, 1, 0, 1, 1]]
SPREAD = [[0, 1, 2, 0, 1, 2], [2, 2, 2, 1, 2, 0]]
RANK_TIMEOUT = 8
SLOW_RANK_0 = "import time; clock = time.perf_counter; time.perf_counter = lambda: 1000 * clock()"
"""To its own timings, all that rank 0 does takes 1,000 times as long."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("a")


@pytest.fixture(scope="module")
def a(folder):
    return save_tiny(folder, FAMILY)


@pytest.fixture(scope="module")
def b():
    return tiny_model(FAMILY, seed=1)


@pytest.fixture(scope="module")
def shared(a, folder):
    flags = "--placement", write_plan(folder / "plan.json", UNEQUAL), "--max-experts", 4
    flags += "--rank-timeout", RANK_TIMEOUT, "--kv-tokens", 16384, "--metrics-port", 0
    flags += "--expert-parallel", 3
    with Shared(lambda: serve(folder, *flags, command=patched(SLOW_RANK_0))) as shared:
        yield shared


@pytest.fixture
def as_started(shared):
    """The server has taken no update, and has not slept through a timing of its ranks."""
    with SamplerClient(shared.get().address) as client:
        synced = client.status().weight_version
    if synced:
        shared.close()


@pytest.fixture
def server(shared):
    return shared.get()


@pytest.fixture
def client(server, a, tmp_path):
    assert server.process.poll() is None, server.log
    with SamplerClient(server.address) as client:
        yield client
        client.sync_weights(a)
        move(server, tmp_path, UNEQUAL)


def test_the_metrics_show_which_rank_is_slow(as_started, server):
    wait_until(lambda: ("rank_speed", "0", "0") in server.metrics())
    metrics = server.metrics()
    speeds = [metrics["rank_speed", str(rank), "0"] for rank in range(3)]  # Labels sort by name.
    assert 10 * speeds[0] < min(speeds[1:])
    assert np.prod(speeds) == pytest.approx(1)
    assert_kept("ranks", describe.metrics(server))


def test_a_checkpoint_loaded_by_a_plan_matches_transformers(
    as_started, server, client, a, tmp_path
):
    assert live_plan(server, tmp_path) == UNEQUAL
    assert_all_follow(generate(client), a)
    rollouts = generate(client, top_logprobs=3)
    for rollout, score in zip(rollouts, client.score(rollouts, top_logprobs=3), strict=True):
        assert_top_follows(rollout, a)
        np.testing.assert_allclose(score.top_logprobs, rollout.top_logprobs, atol=2e-4)


def test_rollouts_do_not_depend_on_the_placement(server, client, tmp_path):
    first = generate(client)
    for plan in FULL_SWAP, SPREAD:
        assert move(server, tmp_path, plan) == 0
        assert live_plan(server, tmp_path) == plan
        for rollout, expected in zip(generate(client), first, strict=True):
            assert rollout.token_ids == expected.token_ids
            assert np.array_equal(rollout.routes, expected.routes)
            np.testing.assert_allclose(rollout.logprobs, expected.logprobs, atol=1e-4)


def test_rollouts_run_on_through_a_move(server, client, a, tmp_path):
    with generating(client) as future:
        assert move(server, tmp_path, FULL_SWAP) == 0
        steps = client.status().steps
        wait_until(lambda: client.status().steps > steps + 3)
    assert_all_follow(future.result(), a)


def test_routes_forced_to_one_rank_leave_the_others_idle(client, a):
    routes = np.tile(np.array([[0, 1], [1, 2]], np.int16), (len(PROMPTS[2]) - 1, 1, 1))
    forced = copy.deepcopy(a)
    for layer, experts in zip(forced.model.layers[::2], routes[0].tolist(), strict=True):

        def force(router, inputs, output, experts=experts):
            chosen = torch.tensor(experts).expand(len(output[2]), -1)
            gates = (inputs[0] @ router.weight.T).softmax(-1).gather(1, chosen)
            return output[0], gates, chosen

        layer.mlp.gate.register_forward_hook(force)
    [score] = client.score([PROMPTS[2]], routes=[routes])
    np.testing.assert_allclose(score.logprobs, reference(forced, PROMPTS[2]).logprobs, atol=2e-4)


@pytest.mark.parametrize("staging", ["host", "kv_pool", "in_place"])
def test_a_sync_follows_the_live_placement(server, client, b, staging, tmp_path):
    move(server, tmp_path, SPREAD)
    client.sync_weights(b, staging=staging, bucket_bytes=50_000)
    assert_all_follow(generate(client), b)


def test_a_sync_of_single_experts_reaches_their_ranks(client, tmp_path):
    other = save_tiny(tmp_path, FAMILY, seed=2)
    tensors = load_file(tmp_path / "model.safetensors")
    assert "model.layers.0.mlp.experts.5.up_proj.weight" in tensors
    client.sync_weights(tensors)
    assert_all_follow(generate(client), other)


def test_a_delta_builds_on_experts_that_have_moved(server, client, a, tmp_path):
    changed = copy.deepcopy(a)
    client.sync_weights(changed, delta=True)
    move(server, tmp_path, SPREAD)
    changed.model.layers[0].mlp.experts.down_proj.data[:, :2] += 0.5
    client.sync_weights(changed, delta=True)
    assert client.last_sync.sent_bytes < client.last_sync.weight_bytes / 10
    assert_all_follow(generate(client), changed)


def test_a_move_waits_for_an_update_under_way(server, client, b, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        with stalled_sync(client, b, bucket_bytes=30_000) as syncing:
            wait_until(lambda: client.status().state == "updating")
            moving = pool.submit(move, server, tmp_path, FULL_SWAP)
            time.sleep(0.3)
            assert not moving.done()
        assert syncing.result() and moving.result() == 0
    assert_all_follow(generate(client), b)


def test_a_sync_returns_only_when_a_slow_rank_has_its_part(server, client, b):
    source, slow = copy.deepcopy(b), server.children()[0]
    slow.suspend()
    threading.Timer(0.5, slow.resume).start()
    client.sync_weights(source, bucket_bytes=30_000)
    for weight in source.parameters():
        weight.data.fill_(torch.nan)
    assert_all_follow(generate(client), b)


def test_a_bad_chunk_that_was_already_answered_fails_the_sync(server, client, a, b):
    with open_channel(Endpoint(address=server.address)) as channel, generating(client):
        for index in 1, -3:
            requests = transaction(b.state_dict(), mode=weights_pb2.ROLLOUT_MODE_IN_FLIGHT)
            requests[index].chunk.checksum ^= 1
            del requests[-2]  # Verify is optional.
            with refused("DATA_LOSS", "checksum"), sampler_errors():
                list(WeightsStub(channel).Update(iter(requests), timeout=60))
    assert_all_follow(generate(client), a)


def test_a_failed_sync_changes_no_rank(client, a, b):
    with pytest.raises(Exception, match="the source broke"):
        client.sync_weights(failing_halfway(b), bucket_bytes=30_000)
    assert_all_follow(generate(client), a)

    with pytest.raises(Exception, match="the source broke"):
        client.sync_weights(failing_halfway(b), bucket_bytes=30_000, staging="in_place")
    wait_until(lambda: client.status().state == "needs_weights")


def test_a_missing_expert_of_another_rank_is_named(client, folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.0.mlp.experts.2.down_proj.weight"]
    with refused("INVALID_ARGUMENT", r"missing tensors: model.layers.0.mlp.experts.2.down_proj"):
        client.sync_weights(tensors)


def test_all_ranks_sleep_and_wake(server, client, a, b, tmp_path, capsys):
    client.sleep()
    assert move(server, tmp_path, SPREAD) == 1
    assert "asleep" in capsys.readouterr().err
    client.wake()
    assert_all_follow(generate(client), a)

    client.sleep(deep=True)
    client.sync_weights(b)
    client.wake()
    assert_all_follow(generate(client), b)


def test_a_trace_counts_the_routes_of_the_rollouts(server, client, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        tracing = pool.submit(cli, server, "trace", "--out", tmp_path / "t.npz", "--steps", 2)
        while not tracing.done():  # Each call is two steps, whichever of them comes first.
            [[rollout]] = client.generate([PROMPTS[1]], max_new_tokens=2, seed=0, routes=True)
    counts = read_trace(tmp_path / "t.npz").counts
    assert sorted(counts[:, 0].sum(axis=1)) == [2, 18]
    for layer in range(2):
        expected = np.bincount(rollout.routes[:, layer].ravel(), minlength=6)
        assert counts[:, layer].sum(axis=0).tolist() == expected.tolist()


def test_a_plan_made_from_the_servers_own_files_is_taken(server, client, a, tmp_path):
    trace, profile, plan = (tmp_path / name for name in ("t.npz", "profile.json", "plan.json"))
    with generating(client):
        assert cli(server, "trace", "--out", trace, "--steps", 8, "--max-tokens", 6) == 0
        assert cli(server, "profile", "--out", profile, "--tokens", 6, "--seconds", 0.05) == 0
    timed = read_profile(profile)
    assert timed.load == (0, 16, 32, 48, 64)
    assert [device.max_experts for device in timed.devices] == [4, 4, 4]
    assert timed.rest.sequences == (6, 6, 6) and timed.rest.context != 1024  # That of an idle one.
    assert timed.rest.microseconds == timed.rest.equal_microseconds
    assert main(["place", f"--trace={trace}", f"--profile={profile}", f"--out={plan}"]) == 0
    assert cli(server, "move", "--plan", plan) == 0
    assert live_plan(server, tmp_path) == json.loads(plan.read_text())["device_of_expert"]
    assert_all_follow(generate(client), a)


def test_commands_that_cannot_work_say_why(server, tmp_path, capsys):
    def plan(*rows, **fields):
        return "move", "--plan", write_plan(tmp_path / "bad.json", rows, **fields)

    out = "--out", tmp_path / "out"
    for command, cause in [
        (lambda: plan([0] * 6, [1] * 6), "6 experts on rank 0, which has room for 4"),
        (lambda: plan([0, 1, 2, 3, 0, 0], SPREAD[1]), "bad.json: device_of_expert[0][3] is 3"),
        (lambda: plan(SPREAD[0]), "bad.json: made for another model"),
        (lambda: plan(*SPREAD, model="other"), "bad.json: made for another model"),
        (lambda: ("trace", *out, "--seconds", 0.05), "no step ran in 0.05 s"),
        (lambda: ("trace", *out, "--steps", 10**8), "steps must be from 1 to"),
        (lambda: ("profile", *out, "--tokens", 5000), "tokens must be from 1 to 1024"),
        (lambda: ("profile", *out, "--max-experts", 1), "max_experts must be from 2 to 6"),
        (lambda: ("profile", *out, "--context", 2049), "context must be from 1 to 2048"),
        (lambda: ("profile", *out, "--replica", 1), "not a fleet, so it has no replica 1"),
        (lambda: ("profile", "--out", tmp_path), "it is a folder"),
    ]:
        assert cli(server, *command()) == 1
        assert cause in capsys.readouterr().err
    assert not out[1].exists()

    with open_channel(Endpoint(address=server.address)) as channel:
        for request in pb.Plan(), pb.Plan(layers=2), pb.Plan(layers=2, rank_of_expert=[7] * 12):
            with pytest.raises(grpc.RpcError) as caught:
                PlacementStub(channel).Move(request, timeout=60)
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert live_plan(server, tmp_path) == UNEQUAL


def test_a_nan_in_an_expert_of_another_rank_is_named(client, a, folder):
    tensors = load_file(folder / "model.safetensors")
    tensors[name := "model.layers.0.mlp.experts.2.down_proj.weight"][0, 0] = torch.nan
    with refused("INVALID_ARGUMENT", f"{name} holds NaN"):
        client.sync_weights(iter(tensors.items()))
    assert_all_follow(generate(client), a)


def test_a_hung_rank_fails_calls_and_ends_every_process(server, shared, request):
    request.addfinalizer(shared.close)
    ranks = server.children()
    with SamplerClient(server.address) as client, generating(client) as future:
        ranks[-1].send_signal(signal.SIGSTOP)
        with refused("INTERNAL", f"rank 2 has not answered for {RANK_TIMEOUT} s"):
            future.result()
    assert server.process.wait(60) == 1
    wait_until_gone(ranks)
