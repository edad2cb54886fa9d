"""Adapters with ranks, replicas, drafts and recurrent layers."""

from copy import deepcopy

import pytest

from tests.adapters.cases import (
    OTHER_BASE,
    PROMPT,
    SHORT,
    Running,
    assert_each_follows,
    assert_versions_follow,
    generate_for_a_while,
    serve_base,
    sync_both,
)
from tests.checks import refused
from tests.fleet.cases import flat, prompts, replica_process, wait_until_whole
from tests.lora import adapted
from tests.parallel.cases import move
from tests.servers import wait_until

RANKS = "--expert-parallel", 2


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("qwen3_5_moe_text", (), id="recurrent"),
        pytest.param("qwen3_moe", (*RANKS, "--attention-parallel", "data"), id="data-parallel"),
        pytest.param("qwen3_moe", RANKS, id="ranks", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", ("--replicas", 2), id="fleet", marks=pytest.mark.slow),
    ],
)
def test_updates_in_every_mode_and_sleep(tmp_path, family, flags):
    with serve_base(tmp_path, *flags, family=family) as setup:
        client, policies = setup.client, {"first": setup.first, "second": setup.second}
        sync_both(setup)
        assert_each_follows(client, policies | {None: setup.base})
        with refused("INVALID_ARGUMENT", "--max-adapter-rank 8"):
            client.sync_adapter("first", adapted(setup.base, r=9))
        with refused("INVALID_ARGUMENT", OTHER_BASE):
            client.sync_adapter("first", adapted(deepcopy(setup.first).merge_and_unload()))

        running = Running(client, "first", "second", None)
        client.sync_adapter("first", setup.later, mode="in_flight")
        generate_for_a_while(client, None)
        client.sync_adapter("first", setup.first, mode="abort")
        assert_versions_follow(running.wait_for("first"), {1: setup.first, 2: setup.later})
        assert client.sync_adapter("first", setup.later) == 4
        running.advance()
        assert running.ended.keys() == {"first"}
        assert_versions_follow(running.abort()[1], {1: setup.second})
        # Neither the old version's KV nor its recurrent states may serve the new one.
        assert_each_follows(client, policies | {"first": setup.later})

        client.sleep()
        client.drop_adapter("first")
        client.sync_adapter("third", setup.first)
        client.wake()
        if flags[:2] == RANKS:
            layers, experts = setup.base.config.num_hidden_layers, setup.base.config.num_experts
            assert move(setup.server, tmp_path, [[1, 0] * (experts // 2)] * layers) == 0
        assert_each_follows(client, {"third": setup.first, "second": setup.second})


def test_drafts_are_checked_by_each_rollouts_own_adapter(tmp_path):
    with serve_base(tmp_path, "--draft-tokens", 3) as setup:
        sync_both(setup)
        policies = {"first": setup.first, None: setup.base, "second": setup.second}
        options = SHORT | {"temperature": 0, "max_new_tokens": 80, "adapter": list(policies)}
        for [rollout] in setup.client.generate([PROMPT[:9]] * 3, **options):
            version = int(rollout.adapter is not None)
            assert_versions_follow(rollout, {version: policies[rollout.adapter]})
        assert setup.client.status().accepted_tokens > 0


def test_restarted_replicas_get_the_adapters_back(tmp_path):
    with serve_base(tmp_path, "--replicas", 2) as setup:
        client = setup.client
        sync_both(setup)
        client.sync_adapter("third", setup.later)
        client.drop_adapter("first")
        client.sync_adapter("second", setup.second, version=7)
        for index in 0, 1:  # Both at once, so that neither can copy from the other.
            replica_process(setup.server, index).kill()
        wait_until(lambda: all(replica.restarts for replica in client.status().replicas))
        wait_until_whole(client)

        before, expected = client.status().replicas, [{7: setup.second}, {1: setup.later}] * 3
        groups = client.generate(prompts(6), adapter=["second", "third"] * 3, **SHORT)
        for rollout, policies in zip(flat(groups), expected, strict=True):
            assert_versions_follow(rollout, policies)
        for index in 0, 1:
            tokens = before[index].generated_tokens
            wait_until(lambda i=index, t=tokens: client.status().replicas[i].generated_tokens > t)
