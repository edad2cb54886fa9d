"""Real fleets: where prompts are found cached, and what a restarted replica keeps."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.fleet import PACED
from tests.fleet import cases
from tests.fleet.cases import assert_versions_hold, flat, prompts
from tests.parallel.cases import write_plan
from tests.servers import serve, wait_until
from tests.tiny import save_tiny, tiny_model
from trainer_bridge import SamplerClient

pytestmark = pytest.mark.slow

SHORT = {"max_new_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """With drafts, and the second replica three times slower."""
    folder = tmp_path_factory.mktemp("fleet")
    model = save_tiny(folder, "qwen3_moe")
    flags = "--replicas", 2, "--kv-tokens", 16384, "--draft-tokens", 3
    with (
        serve(folder, *flags, command=PACED, env={"STEP_MS": "15,45"}) as server,
        SamplerClient(server.address) as client,
    ):
        yield server, client, model


def total(client, name):
    return [getattr(replica, name) for replica in client.status().replicas]


def one_call_each(call, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(call, items))


def assert_stay_with_their_prefixes(client, texts):
    """Each replica gets some prompts. Their later samples and turns then find them cached."""
    before = total(client, "generated_tokens")
    for _ in range(8):
        moved = total(client, "moved_rollouts")
        client.generate(texts, **SHORT)
        if total(client, "moved_rollouts") == moved:
            break
        texts = [text[1:] + text[:1] for text in texts]  # One replica may now have them all.
    wait_until(lambda: all(map(int.__gt__, total(client, "generated_tokens"), before)))
    for _ in range(8):
        moved, misses = total(client, "moved_rollouts"), cache_misses(client, texts)
        # On a busy host, calls last long enough to be moved away from their prefixes.
        if not any(misses) or total(client, "moved_rollouts") == moved:
            break
    assert not any(misses)


def cache_misses(client, texts):
    """For a sample of each text and two further turns, the tokens that should have been cached."""
    samples = one_call_each(lambda text: client.generate([text], **SHORT)[0][0], texts[::-1])
    misses = [128 - sample.cached_tokens for sample in samples]
    for _ in range(2):
        lengths = [len(each.prompt_ids + each.token_ids) for each in samples]
        samples = one_call_each(lambda each: client.extend([each], [[9] * 70], **SHORT)[0], samples)
        misses += [n - 1 - each.cached_tokens for n, each in zip(lengths, samples, strict=True)]
    return misses


def test_moved_rollouts_stay_right_with_drafts_and_their_next_turns_follow(running):
    _, client, model = running
    settings = {"n": 2, "max_new_tokens": 150, "seed": 3, "ignore_eos": True, "routes": True}
    rollouts = flat(client.generate(prompts(6), **settings))
    status = client.status()
    assert status.accepted_tokens and total(client, "moved_rollouts")[1]
    assert status.replicas[0].speed > 1.5 * status.replicas[1].speed
    turns = client.extend(rollouts, [[9]] * 12, **SHORT)
    assert [turn.cached_tokens for turn in turns] == [10 + 150 - 1] * 12
    assert_versions_hold(rollouts, {0: model})


def test_samples_and_turns_find_their_prefix_also_after_a_sync_and_a_restart(running):
    server, client, _ = running
    assert_stay_with_their_prefixes(client, texts := prompts(12, 150))
    client.sync_weights(synced := tiny_model("qwen3_moe", 1))
    assert_stay_with_their_prefixes(client, texts[::-1])
    cases.replica_process(server, 0).kill()
    wait_until(lambda: total(client, "restarts")[0])
    cases.wait_until_whole(client)
    assert_stay_with_their_prefixes(client, texts)
    assert_versions_hold(flat(client.generate(texts, **SHORT)), {1: synced})


def test_a_restarted_replica_takes_the_placement_that_it_had_found(tmp_path):
    save_tiny(tmp_path, "granitemoe")
    lopsided = write_plan(tmp_path / "plan.json", [[1] * 8] * 2)
    flags = "--replicas", 2, "--expert-parallel", 2, "--kv-tokens", 4096, "--placement", lopsided
    with (
        serve(tmp_path, *flags, "--max-experts", 8, "--rebalance-seconds", 0.01) as server,
        SamplerClient(server.address) as client,
    ):

        def moves():
            return list(map(int, re.findall(r"\[replica 0\] Moved (\d+) experts", server.log)))

        client.sync_weights(synced := tiny_model("granitemoe", 1))
        while not moves():
            client.generate(prompts(4), max_new_tokens=70, ignore_eos=True)
        time.sleep(3)  # The front end asks for the placement once a second.
        learned = moves()
        cases.replica_process(server, 0).kill()
        wait_until(lambda: total(client, "restarts")[0])
        cases.wait_until_whole(client)
        # It has run no step, so it cannot have found this move by itself.
        [restored] = moves()[len(learned) :]
        assert learned[0] - sum(learned[1:]) <= restored <= sum(learned)
        assert_versions_hold(flat(client.generate(prompts(8), **SHORT)), {1: synced})
        wait_until(lambda: total(client, "generated_tokens")[0])
