import itertools
import re

import numpy as np
import psutil

from tests.checks import assert_drawn_by
from tests.servers import wait_until
from tests.tiny import assert_same_routes

ANNOUNCEMENT = r"Replica {} is process (\d+) on \S+, at (\S+)"
_UNUSED_SEEDS = itertools.count(10**6)


def replica_process(server, index):
    return psutil.Process(int(re.findall(ANNOUNCEMENT.format(index), server.log)[-1][0]))


def replica_address(server, index):
    return re.findall(ANNOUNCEMENT.format(index), server.log)[-1][1]


def wait_until_whole(client):
    wait_until(lambda: all(r.state == "ready" for r in client.status().replicas), timeout=240)


def wait_until_generating(client, indices=(0, 1)):
    """Until these replicas are in the middle of some rollouts."""
    before = client.status().replicas

    def generating():
        now = client.status().replicas
        return all(
            now[i].rollouts and now[i].generated_tokens > before[i].generated_tokens
            for i in indices
        )

    wait_until(generating)


def from_every_replica(client):
    """Yields ever larger batches of short rollouts, until each ready replica has generated some."""
    before = client.status().replicas
    for count in range(4, 200, 4):
        yield flat(client.generate(new_prompts(count), max_new_tokens=2, seed=1, timeout=60))
        pairs = zip(before, client.status().replicas, strict=True)
        if all(b.generated_tokens > a.generated_tokens for a, b in pairs if a.state == "ready"):
            return
    raise AssertionError("a replica generated nothing")


def prompts(count, length=10, seed=None):
    return np.random.default_rng(seed or count).integers(4, 200, (count, length)).tolist()


def new_prompts(count):
    """A fleet spreads these. Prompts that it has seen may all go to the replica that has them."""
    return prompts(count, seed=next(_UNUSED_SEEDS))


def flat(groups):
    return [rollout for group in groups for rollout in group]


def in_order(stream):
    return sorted(stream, key=lambda rollout: (rollout.prompt_index, rollout.sample_index))


def assert_versions_hold(rollouts, models):
    """Each token has the log-probability that transformers gives under its version's weights."""
    assert rollouts
    for rollout in rollouts:
        versions = np.unique(rollout.versions)
        assert (np.diff(rollout.versions) >= 0).all()
        for version in versions:
            expected = assert_drawn_by(rollout, models[version], rollout.versions == version)
            if rollout.routes is not None and len(versions) == 1:
                assert_same_routes(rollout.routes, expected)


def assert_same_draws(rollouts, expected):
    """On a CPU the batch changes the last bits, which once in a great while tips a draw."""

    def key(rollout):
        return rollout.prompt_index, rollout.sample_index, rollout.prompt_ids, rollout.seed

    def drawn(rollout):
        return rollout.token_ids, rollout.text, rollout.finish_reason

    assert list(map(key, rollouts)) == list(map(key, expected))
    tipped = sum(drawn(a) != drawn(b) for a, b in zip(rollouts, expected, strict=True))
    assert tipped <= (len(expected) > 4)
