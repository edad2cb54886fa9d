"""Updates and sleep while rollouts run, and in every order."""

import itertools
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.checks import assert_follows, refused
from tests.servers import wait_until
from tests.tiny import reference
from tests.trainer_bridge.sync.cases import (
    PROMPT,
    assert_identical,
    failing_halfway,
    probe,
    running_rollout,
    stalled_sync,
)
from trainer_bridge import SamplerClient, SamplerError

TOKENS = 400


def test_by_default_running_rollouts_finish_on_the_old_weights(client, a, b):
    with running_rollout(client, TOKENS) as running:
        version = client.sync_weights(b.model)
        rollout = running.result()
    assert (rollout.finish_reason, set(rollout.versions)) == ("length", {version - 1})
    assert_follows(rollout, a.model)
    assert_identical(probe(client), b.fresh)


@pytest.mark.parametrize("staging", ["host", "kv_pool"])
def test_in_flight_rollouts_keep_their_records_and_go_on_under_b(client, a, b, staging):
    with running_rollout(client) as running:
        version = client.sync_weights(b.model, mode="in_flight", staging=staging)
        drawn = client.status().generated_tokens
        beside = probe(client)
        wait_until(lambda: client.status().generated_tokens > drawn + 10)
        client.abort()
        rollout = running.result()

    assert_identical(beside, b.fresh, batched=True)  # The old pages served nobody else.
    old = int((rollout.versions == version - 1).sum())
    assert 0 < old < len(rollout.versions)
    assert (rollout.versions[old:] == version).all()
    tokens, cut = PROMPT + rollout.token_ids, len(PROMPT) - 1 + old
    under_a, under_b = reference(a.model, tokens), reference(b.model, tokens)
    logprobs = np.concatenate([under_a.logprobs[:cut], under_b.logprobs[cut:]])
    np.testing.assert_allclose(rollout.logprobs, logprobs[len(PROMPT) - 1 :], atol=2e-4)
    routes = np.concatenate([under_a.routes[:cut], under_b.routes[cut:]])
    clear = np.concatenate([under_a.margins[:cut], under_b.margins[cut:]]) > 1e-3
    assert np.array_equal(np.sort(rollout.routes)[clear], np.sort(routes)[clear])


def test_abort_mode_returns_partial_rollouts(client, a, b):
    with running_rollout(client) as running:
        version = client.sync_weights(b.model, mode="abort")
        rollout = running.result()
    assert (rollout.finish_reason, set(rollout.versions)) == ("abort", {version - 1})
    assert_follows(rollout, a.model)
    assert_identical(probe(client), b.fresh)


def test_generation_goes_on_while_the_host_stages_an_update(client, a, b):
    with stalled_sync(client, b.model) as sync:
        assert client.status().state == "updating"
        assert_identical(probe(client), a.fresh)
    assert sync.result() == client.status().weight_version
    assert client.last_sync.staging == "host"


def test_a_call_that_comes_during_a_pause_waits_for_the_new_weights(client, b):
    with ThreadPoolExecutor(1) as pool, stalled_sync(client, b.model, staging="in_place"):
        waiting = pool.submit(probe, client)
        wait_until(lambda: client.status().waiting)
    assert_identical(waiting.result(), b.fresh)


@pytest.mark.parametrize("staging", ["kv_pool", "in_place"])
def test_a_failed_in_flight_update_never_lets_a_rollout_see_a_blend(client, a, b, staging):
    with running_rollout(client, TOKENS if staging == "kv_pool" else 1500) as running:
        with pytest.raises(OSError):
            options = {"mode": "in_flight", "staging": staging, "bucket_bytes": 16384}
            client.sync_weights(failing_halfway(b.model), **options)
        rollout = running.result()
    assert rollout.finish_reason == ("length" if staging == "kv_pool" else "abort")
    assert_follows(rollout, a.model)


def test_giving_up_on_the_wait_for_rollouts_lets_others_in_again(client, a, b):
    with running_rollout(client, 1850, n=2):
        with refused("DEADLINE_EXCEEDED"):
            client.sync_weights(b.model, timeout=0.2)
        assert_identical(probe(client), a.fresh, batched=True)
        assert client.status().running


def test_sleep_keeps_the_weights_and_refuses_until_wake(client, a):
    with running_rollout(client) as running:
        client.sleep(mode="abort")
        assert running.result().finish_reason == "abort"
    assert client.status().state == "asleep"
    with refused("FAILED_PRECONDITION", r"call wake\(\)"):
        probe(client)
    client.wake()
    assert_identical(probe(client), a.fresh)
    with refused("INVALID_ARGUMENT", "cannot go on during sleep"):
        client.sleep(mode="in_flight")


def test_after_deep_sleep_only_a_sync_lets_generation_go_on(client, b):
    client.sleep(deep=True)
    client.wake()
    assert client.status().state == "needs_weights"
    with refused("FAILED_PRECONDITION", "deep sleep discarded the weights"):
        probe(client)
    client.sync_weights(b.model)
    assert_identical(probe(client), b.fresh)


def test_every_order_of_three_transitions_ends_in_the_right_state(client, a, b):
    steps = ["sleep", "deep", "wake", "sync", "fail"]
    asleep, held, versions = False, a, itertools.count(client.status().weight_version + 1)
    others = itertools.cycle([b, a])
    for step in shortest_walk_through_all_triples(steps):
        if step == "sync":
            held = next(others)
            assert client.sync_weights(held.model) == next(versions)
        elif step == "fail":
            held = None
            with pytest.raises(OSError):
                source = failing_halfway(b.model)
                client.sync_weights(source, staging="in_place", bucket_bytes=65536)
        elif step == "wake":
            asleep = False
            client.wake()
        else:
            asleep, held = True, None if step == "deep" else held
            client.sleep(deep=step == "deep")

        state = "asleep" if asleep else "serving" if held else "needs_weights"
        wait_until(lambda state=state: client.status().state == state)
        if state == "serving":
            assert_identical(probe(client), held.fresh)
        else:
            with refused("FAILED_PRECONDITION", "call"):
                probe(client)


def shortest_walk_through_all_triples(steps):
    """Martin's construction of a de Bruijn sequence."""
    walk, unseen = [steps[0]] * 2, set(itertools.product(steps, repeat=3))
    while unseen:
        walk.append(next(step for step in reversed(steps) if (*walk[-2:], step) in unseen))
        unseen.remove(tuple(walk[-3:]))
    return walk


def test_overlapping_calls_succeed_or_get_a_typed_error(server, client, a, b):
    holder, rollouts = {client.status().weight_version: a}, []

    def act(seed):
        rng = random.Random(seed)
        with SamplerClient(server.address) as own:
            for _ in range(25):
                weights, mode = rng.choice([a, b]), rng.choice(["wait", "abort"])
                action = rng.choice(["generate"] * 4 + ["sync", "wake"] * 2 + ["sleep"])
                if action == "sync":
                    staging = rng.choice(["auto", "in_place"])
                    holder[own.sync_weights(weights.model, mode=mode, staging=staging)] = weights
                elif action == "sleep":
                    own.sleep(deep=rng.random() < 0.3, mode=mode)
                elif action == "wake":
                    own.wake()
                else:
                    try:
                        rollouts.append(probe(own))
                    except SamplerError as error:
                        assert error.code.name == "FAILED_PRECONDITION"

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(act, range(4)))
    client.wake()
    holder[client.sync_weights(b.model)] = b
    assert any(rollout.finish_reason == "length" for rollout in rollouts)
    for rollout in [*rollouts, probe(client)]:
        if rollout.finish_reason != "abort":
            (version,) = set(rollout.versions.tolist())
            assert_identical(rollout, holder[version].fresh, batched=True)


def test_a_paused_server_does_not_count_the_pause_against_a_lease(server, client, b):
    with stalled_sync(client, b.model, lease=2) as sync:
        wait_until(lambda: client.status().state == "updating")
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(2.2)
        server.process.send_signal(signal.SIGCONT)
        time.sleep(0.2)
    assert sync.result() == client.status().weight_version


def test_an_exclusive_client_gets_rollouts_of_its_own_weights_or_an_error(server, client, a, b):
    with SamplerClient(server.address, exclusive=True) as own:
        for _ in range(2):
            assert not own.synced_last()
            for call in lambda: probe(own), lambda: own.score([PROMPT]):
                with refused("FAILED_PRECONDITION", "another client has synced"):
                    call()
            own.sync_weights(b.model)
            assert own.synced_last()
            assert_identical(probe(own), b.fresh)
            assert_identical(probe(client), b.fresh)  # Other clients share the server as ever.
            client.sync_weights(a.model)


def test_a_rollout_outlives_its_owners_sync_but_not_anothers(server, client, a, b):
    with SamplerClient(server.address, exclusive=True) as own:
        own.sync_weights(a.model)
        with running_rollout(own) as running:
            own.sync_weights(b.model, mode="in_flight")
        assert running.result().finish_reason == "abort"

        with running_rollout(own) as running:
            client.sync_weights(a.model, mode="in_flight")
            own.sync_weights(b.model, mode="in_flight")  # Too late to undo the other's tokens.
        with refused("FAILED_PRECONDITION", "another client has synced"):
            running.result()
