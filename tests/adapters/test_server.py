"""Rollouts of adapters and their updates, through one server."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import grpc
import numpy as np
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model

from sampler.cli.main import main
from sampler_protos import codec
from sampler_protos.errors import sampler_errors
from sampler_protos.v1 import sampler_pb2, weights_pb2
from sampler_protos.v1.weights_pb2_grpc import WeightsStub
from tests.adapters.cases import (
    OTHER_BASE,
    PROMPT,
    SHORT,
    Running,
    assert_each_follows,
    assert_versions_follow,
    generate_for_a_while,
)
from tests.checks import assert_follows, refused
from tests.episodes.cases import cut
from tests.lora import adapted, saved
from tests.processes import run_ranks
from tests.servers import serve, wait_until
from tests.snippets import run_snippets
from tests.tiny import reference, tiny_model
from tests.trainer_bridge.sync.test_wire import transaction
from trainer_bridge import AsyncSamplerClient, SamplerClient


def assert_nothing_changed(setup):
    assert setup.client.status().adapters == {"first": 1, "second": 1}
    assert_each_follows(setup.client, {"first": setup.first, "second": setup.second}, n=1)


def test_two_adapters_and_the_base_in_one_batch_each_match_peft(setup, client):
    policies = {"first": setup.first, None: setup.base, "second": setup.second}
    first, base, second = assert_each_follows(client, policies)
    assert {*first[0].versions, *second[1].versions} == {1}
    assert set(base[0].versions) == {client.status().weight_version}
    scores = client.score([PROMPT] * 3, adapter=list(policies))
    for score, policy in zip(scores, policies.values(), strict=True):
        np.testing.assert_allclose(score.logprobs, reference(policy, PROMPT).logprobs, atol=2e-4)
    for one, other in (0, 1), (1, 2), (0, 2):
        assert np.abs(scores[one].logprobs - scores[other].logprobs).mean() > 0.01


def test_a_rollout_is_scored_by_the_base_unless_an_adapter_is_named(setup, client):
    [[rollout]] = client.generate([PROMPT], adapter="first", **SHORT)
    [own], [base] = client.score([rollout], adapter="first"), client.score([rollout])
    np.testing.assert_allclose(own.logprobs, rollout.logprobs, atol=2e-4)
    expected = reference(setup.base, PROMPT + rollout.token_ids).logprobs[-5:]
    np.testing.assert_allclose(base.logprobs, expected, atol=2e-4)


def test_the_page_on_adapters(setup, client):
    names = run_snippets("adapters.md", client=client, model=setup.later, prompt=PROMPT)
    [[own], [plain]], rollout = names["mixed"], names["group"][0]
    assert_versions_follow(own, {1: setup.later})
    assert (rollout.adapter, plain.adapter) == ("maths", None)
    expected = reference(setup.base, PROMPT + rollout.token_ids).logprobs[len(PROMPT) - 1 :]
    np.testing.assert_allclose(names["reference"][0].logprobs, expected, atol=2e-4)
    assert "maths" not in client.status().adapters


def test_a_score_from_a_server_that_ignored_the_adapter_is_refused():
    request = sampler_pb2.ScoreRequest(token_ids=bytes(8), adapter="first")
    response = sampler_pb2.ScoreResponse(parts=[sampler_pb2.Score(logprobs=bytes(4))])
    with refused("UNIMPLEMENTED", "too old for adapters"):
        codec.read_scores([request], [response])


def test_an_update_empties_only_its_own_adapters_cache(setup, client):
    policies = {"first": setup.first, "second": setup.second, None: setup.base}
    groups = assert_each_follows(client, policies, n=1)
    assert [group[0].cached_tokens for group in groups[:2]] == [0, 0]
    assert client.sync_adapter("first", setup.later, version=1) == 1  # The same number again.
    groups = assert_each_follows(client, policies | {"first": setup.later}, n=1)
    assert [group[0].cached_tokens for group in groups] == [0, 128, 128]


def test_later_turns_keep_their_adapter_unless_given_another(setup, client):
    groups = client.generate([PROMPT] * 2, adapter=["first", None], **SHORT)
    rollouts = [group[0] for group in groups]
    resumed = client.resume([cut(each, 2) for each in rollouts], ignore_eos=True)
    assert [each.token_ids for each in resumed] == [each.token_ids for each in rollouts]
    episode, plain = client.extend(rollouts, [[7, 8]] * 2, ignore_eos=True)
    assert (episode.adapter, plain.adapter) == ("first", None)
    assert episode.cached_tokens >= 128
    assert_versions_follow(episode, {1: setup.first})
    [[carried], [fresh]] = client.generate([(episode, [9]), PROMPT], adapter="second", **SHORT)
    assert (carried.adapter, fresh.adapter) == ("first", "second")
    assert_versions_follow(carried, {1: setup.first})

    client.sync_adapter("second", setup.second, version=70)
    switched, based = client.extend([episode] * 2, [[9]] * 2, adapter=["second", None])
    assert (switched.adapter, based.adapter) == ("second", None)
    assert_versions_follow(switched, {1: setup.first, 70: setup.second})


def test_the_asyncio_client_has_the_same_calls(setup):
    async def run():
        async with AsyncSamplerClient(setup.server.address) as client:
            assert await client.sync_adapter("third", setup.later) == client.last_sync.version == 1
            assert await client.synced_last(adapter="third")
            [rollout] = [r async for r in client.stream([PROMPT], adapter="third", **SHORT)]
            await client.drop_adapter("third")
            assert "third" not in (await client.status()).adapters
            return rollout

    assert_follows(asyncio.run(run()), setup.later)


def test_the_command_line_names_adapters(setup, capsys):
    address = "--address", setup.server.address
    assert main(["status", *address]) == 0
    assert "adapter second     version 1" in capsys.readouterr().out
    flags = "--ids", "5,17", "--max-new-tokens", "1", "--json", "--adapter", "second"
    assert main(["generate", *flags, *address]) == 0
    assert json.loads(capsys.readouterr().out)["adapter"] == "second"


def test_an_update_in_flight_recomputes_only_its_own_rollouts(setup, client):
    running, before = Running(client, "first", "second", None), client.status().preemptions
    assert client.sync_adapter("first", setup.later, mode="in_flight") == 2
    generate_for_a_while(client, None)
    first, second, _ = running.abort()
    assert client.status().preemptions == before + 1
    assert_versions_follow(first, {1: setup.first, 2: setup.later})
    assert_versions_follow(second, {1: setup.second})


@pytest.mark.parametrize("drop", [False, True])
def test_abort_mode_ends_only_its_own_rollouts_even_within_a_call(setup, client, drop):
    running = Running(client, "first", "second", None)
    if drop:
        client.drop_adapter("first", mode="abort")
    else:
        client.sync_adapter("first", setup.later, mode="abort")
    first = running.wait_for("first")
    assert first.finish_reason == "abort"
    assert_versions_follow(first, {1: setup.first})
    assert client.status().running == 2
    assert_versions_follow(running.abort()[1], {1: setup.second})


def test_a_waiting_update_holds_up_only_its_own_adapter(setup, client):
    own, others = Running(client, "first"), Running(client, "second", None)

    def is_held():
        streams.append(client.stream([PROMPT], adapter="first", **SHORT))
        generate_for_a_while(client, None)
        return client.status().waiting

    with ThreadPoolExecutor(1) as pool:
        update, streams = pool.submit(client.sync_adapter, "first", setup.later), []
        try:
            wait_until(is_held)
            assert client.sync_adapter("third", setup.first) == 1
            assert not update.done()
        finally:
            [old] = own.abort()
        assert update.result() == 2
    assert_versions_follow(old, {1: setup.first})
    assert_versions_follow(next(streams[-1]), {2: setup.later})
    assert [each.finish_reason for each in others.abort()] == ["abort", "abort"]


def test_an_update_does_not_wait_for_the_rest_of_a_mixed_call(setup, client):
    limits = SHORT | {"max_new_tokens": [2, 30_000]}
    stream = client.stream([PROMPT] * 2, adapter=["first", "second"], **limits)
    assert next(stream).adapter == "first"
    assert client.sync_adapter("first", setup.later, timeout=60) == 2
    stream.abort()
    assert next(stream).finish_reason == "abort"


def test_an_update_that_times_out_changes_nothing_and_lets_calls_go_on(setup, client):
    running = Running(client, "first")
    with refused("DEADLINE_EXCEEDED"):
        client.sync_adapter("first", setup.later, timeout=0.3)
    assert_nothing_changed(setup)
    assert_versions_follow(running.abort()[0], {1: setup.first})


def test_a_full_sampler_refuses_by_name_and_a_drop_makes_room(setup, client):
    client.sync_adapter("third", setup.later)
    with refused("RESOURCE_EXHAUSTED", "'fourth' does not fit: --max-adapters 3 .*'third'"):
        client.sync_adapter("fourth", setup.later)
    assert client.sync_adapter("third", setup.first) == 2
    client.drop_adapter("second")
    for call in client.generate, client.score:
        with refused("INVALID_ARGUMENT", "no adapter 'second': it has 'first', 'third'"):
            call([PROMPT], adapter="second")
    client.sync_adapter("fourth", setup.later)  # In the slot of one that changed the experts.
    assert client.status().adapters == {"first": 1, "fourth": 1, "third": 2}
    assert_each_follows(client, {"first": setup.first, "third": setup.first, "fourth": setup.later})


def test_what_cannot_be_served_is_refused_and_nothing_is_lost(setup, client):
    base = setup.base
    infinite, unfrozen, rescaled, other, two = (adapted(base) for _ in range(5))
    infinite.get_decoder().layers[1].self_attn.v_proj.lora_B["default"].weight.data[0] = torch.inf
    unfrozen.get_decoder().norm.requires_grad_()
    rescaled.get_decoder().layers[0].self_attn.q_proj.set_scale("default", 2)
    other.config.rms_norm_eps = 0.5
    two.add_adapter("more", LoraConfig(target_modules=["q_proj"]))
    two.base_model.set_adapter(["default", "more"])
    ia3 = IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    for model, cause in [
        (infinite, r"1\.self_attn\.v_proj\.lora_B\.weight holds NaN or infinity"),
        (adapted(base, r=9), "'first'.* does not fit.* --max-adapter-rank 8"),
        (adapted(base, use_dora=True), "use_dora.* use sync_weights"),
        (adapted(base, modules_to_save=["lm_head"]), "lm_head.* use sync_weights"),
        (get_peft_model(deepcopy(base), ia3), "IA3Config.* use sync_weights"),
        (unfrozen, r"also trains .*norm\.weight"),
        (rescaled, "rescaled to 3, but its config gives 1.5"),
        (other, "rms_norm_eps is 0.5 in the model"),
        (adapted(tiny_model("qwen3_moe", 1, max_position_embeddings=32768)), OTHER_BASE),
        (adapted(deepcopy(setup.first).merge_and_unload()), OTHER_BASE),
        (two, "a rollout can use only one"),
        (base, "takes a PEFT model, not Qwen3MoeForCausalLM"),
        (setup.later.state_dict(), "takes a PEFT model"),
    ]:
        with refused("INVALID_ARGUMENT", cause):
            client.sync_adapter("first", model, mode="abort")
    for call, cause in [
        (lambda: client.sync_adapter("", setup.later), "cannot be empty"),
        (lambda: client.sync_adapter("a\n", setup.later), "printable"),
        (lambda: client.sync_adapter("first", setup.later, delta=True), "no option 'delta'"),
        (lambda: client.drop_adapter("third"), "no adapter 'third'"),
        (lambda: client.drop_adapter("first", mode="in_flight"), "use mode 'wait' or 'abort'"),
        (lambda: client.generate([PROMPT], adapter=["first", None]), "2 entries for 1 prompts"),
        (lambda: client.generate([PROMPT], adapter=3), "must be a string"),
    ]:
        with refused("INVALID_ARGUMENT", cause):
            call()
    assert_nothing_changed(setup)


def test_a_damaged_or_unfinished_stream_is_rolled_back(setup):
    config, tensors = saved(setup.later)
    header = weights_pb2.Adapter(name="first", config_json=json.dumps(config, default=list))
    begin, *chunks, _, commit = transaction(tensors, size=2048, adapter=header)
    damaged, no_config = deepcopy(chunks[0]), deepcopy(begin)
    damaged.chunk.checksum ^= 1
    no_config.begin.adapter.config_json = "[]"
    with grpc.insecure_channel(setup.server.address) as channel:
        stub = WeightsStub(channel)
        for method, requests, code, cause in [
            (stub.UpdateAdapter, [begin, damaged], "DATA_LOSS", "checksum"),
            (stub.UpdateAdapter, [begin, *chunks[:-1], commit], "INVALID_ARGUMENT", "bytes were"),
            (stub.UpdateAdapter, [begin, *chunks], "INVALID_ARGUMENT", "without a commit"),
            (stub.UpdateAdapter, [no_config], "INVALID_ARGUMENT", "not a JSON object"),
            (stub.Update, [begin], "INVALID_ARGUMENT", "must be sent to UpdateAdapter"),
        ]:
            with refused(code, cause), sampler_errors():
                list(method(iter(requests), timeout=60))
        assert_nothing_changed(setup)
        assert list(stub.UpdateAdapter(iter([begin, *chunks, commit])))[-1].committed.version == 2
    assert_each_follows(setup.client, {"first": setup.later})


def test_a_base_that_differs_only_in_form_or_on_purpose_is_accepted(setup, client):
    merged = deepcopy(setup.later)
    merged.merge_adapter()
    assert client.sync_adapter("first", merged) == 2
    assert_each_follows(client, {"first": merged})
    assert client.sync_adapter("first", deepcopy(setup.first).bfloat16()) == 3
    foreign = adapted(tiny_model("qwen3_moe", 1, max_position_embeddings=32768))
    assert client.sync_adapter("first", foreign, check_config=False) == 4


def test_a_models_adapter_of_the_same_name_is_sent_even_if_another_is_active(setup, client):
    model = deepcopy(setup.later)
    config = LoraConfig(target_modules=["o_proj"], lora_alpha=1, init_lora_weights=False)
    torch.manual_seed(0)
    model.add_adapter("third", config)
    client.sync_adapter("third", torch.compile(model, backend="eager"))
    client.sync_adapter("first", model)
    model.set_adapter("third")
    assert_each_follows(client, {"third": model.eval(), "first": setup.later})


def test_an_exclusive_client_gets_only_its_own_adapter_over_its_own_base(started, tmp_path):
    flags = "--max-adapters", 2, "--kv-tokens", 32768
    with (
        serve(started.folder, *flags) as server,
        SamplerClient(server.address, exclusive=True) as own,
        SamplerClient(server.address) as other,
    ):
        with refused("INVALID_ARGUMENT", "'second'.* without --adapter-experts"):
            own.sync_adapter("second", started.second)
        own.sync_adapter("first", started.first)
        other.sync_adapter("second", started.later)
        assert own.synced_last(adapter="first") and not own.synced_last(adapter="second")
        assert_each_follows(own, {"first": started.first, None: started.base})
        with refused("FAILED_PRECONDITION", "another client .* adapter 'second'"):
            own.generate([PROMPT], adapter="second")

        running = Running(own, "first")
        other.sync_adapter("first", started.later, mode="in_flight")
        with refused("FAILED_PRECONDITION", "another client .* adapter 'first'"):
            running.abort()
        own.sync_adapter("first", started.first)
        other.sync_weights(started.base)
        assert not own.synced_last(adapter="first")
        with refused("FAILED_PRECONDITION", "replaced the base"):
            own.generate([PROMPT], adapter="first")
        own.sync_weights(started.base)
        assert_each_follows(own, {"first": started.first})


def test_adapters_outlast_sleep_and_apply_to_a_new_base(setup, client):
    client.sleep()
    assert client.sync_adapter("first", setup.later) == 2
    client.wake()
    assert_each_follows(client, {"first": setup.later, "second": setup.second})
    client.sleep(deep=True)
    client.wake()
    base = tiny_model("qwen3_moe", 1, max_position_embeddings=32768)
    try:
        client.sync_weights(base)
        assert client.status().adapters == {"first": 2, "second": 1}
        assert_each_follows(client, {"first": adapted(base, 3, r=2), None: base})
        client.sleep()
        with refused("INVALID_ARGUMENT", OTHER_BASE):
            client.sync_adapter("first", setup.later)
        assert client.sync_adapter("first", adapted(base)) == 3
        client.sleep(deep=True)
        assert client.sync_adapter("first", setup.later) == 4
        client.wake()
    finally:
        client.sync_weights(setup.base)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [((), "start it with --max-adapters"), (("--read-only", "--max-adapters", 1), "--read-only")],
)
def test_a_server_without_room_or_permission_refuses(started, flags, cause):
    flags = "--kv-tokens", 256, *flags
    with serve(started.folder, *flags) as server, SamplerClient(server.address) as client:
        with refused("FAILED_PRECONDITION", cause):
            client.sync_adapter("first", started.first)
        with refused("INVALID_ARGUMENT", "no adapter 'first'"):
            client.generate([[5]], max_new_tokens=1, adapter="first")


@pytest.mark.slow
def test_every_rank_of_a_sharded_trainer_takes_part(setup, client, tmp_path):
    command = "tests.adapters.sharded_trainer", setup.server.address, tmp_path / "store"
    for output in run_ranks(2, *command):
        assert "version 2, ours: True" in output
    assert_each_follows(client, {"first": setup.second})
