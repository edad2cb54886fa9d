"""Aborted rollouts keep what they have, and can be continued."""

from dataclasses import replace

import numpy as np
import pytest

from tests.checks import assert_follows, refused
from tests.servers import wait_until
from tests.serving.conftest import wait_until_idle
from tests.serving.test_sampling import PROMPT
from tests.serving.test_text import spanning_stop


def cut(rollout, length):
    """What an abort after `length` tokens would have returned."""
    sizes = rollout.support_sizes
    return replace(
        rollout,
        token_ids=rollout.token_ids[:length],
        logprobs=rollout.logprobs[:length],
        versions=rollout.versions[:length],
        routes=rollout.routes[: len(rollout.prompt_ids) + length - 1].copy(),
        support_sizes=None if sizes is None else sizes[:length],
        finish_reason="abort",
    )


def test_aborted_rollouts_resume_with_the_draws_of_an_unbroken_run(chatty):
    client, settings = chatty.client, {"n": 3, "seed": 5, "ignore_eos": True, "routes": True}
    before = client.status().generated_tokens
    stream = client.stream([PROMPT], max_new_tokens=8000, **settings)
    wait_until(lambda: client.status().generated_tokens >= before + 9)
    assert client.abort() == 3
    partial = sorted(stream, key=lambda rollout: rollout.sample_index)
    for rollout in partial:
        assert rollout.finish_reason == "abort" and rollout.token_ids
        assert_follows(rollout, chatty.model)
    wait_until_idle(client)

    total = max(len(rollout.token_ids) for rollout in partial) + 10
    resumed = client.resume(partial, max_new_tokens=total, ignore_eos=True)
    [unbroken] = client.generate([PROMPT], max_new_tokens=total, **settings)
    for rollout, expected in zip(resumed, unbroken, strict=True):
        for field in ("prompt_ids", "token_ids", "text", "finish_reason", "sample_index", "seed"):
            assert getattr(rollout, field) == getattr(expected, field)
        assert_follows(rollout, chatty.model)


def test_resume_keeps_old_records_and_each_rollout_its_own_settings(chatty):
    client, settings = chatty.client, {"max_new_tokens": 12, "ignore_eos": True}
    [[hot]] = client.generate([PROMPT], temperature=2, seed=0, routes=True, **settings)
    [[narrow]] = client.generate([PROMPT], top_k=4, seed=0, routes=True, **settings)
    old = replace(cut(narrow, 5), versions=np.full(5, 99), routes=cut(narrow, 5).routes * 0 + 7)
    unstarted = replace(cut(hot, 0), routes=cut(hot, 0).routes * 0 - 1)

    done, continued, started, full = client.resume([hot, old, unstarted, cut(hot, 12)], **settings)
    assert done is hot
    assert continued.token_ids == narrow.token_ids
    assert continued.support_sizes.tolist() == [4] * 12
    assert continued.versions.tolist() == [99] * 5 + narrow.versions[5:].tolist()
    assert (continued.routes[:9] == 7).all()
    assert np.array_equal(continued.routes[9:], narrow.routes[9:])
    for rollout in (started, full):
        assert (rollout.token_ids, rollout.finish_reason) == (hot.token_ids, "length")
        assert_follows(rollout, chatty.model, 2)

    assert client.resume([hot], **settings) == [hot]
    with refused("INVALID_ARGUMENT", "rollout 1 already has 5 tokens"):
        client.resume([hot, old], max_new_tokens=4)
    with refused("INVALID_ARGUMENT", "flat list"):
        client.resume([[old]], **settings)


def cut_backwards(client, n):
    """Rollouts of two prompts with limits 9 and 5, in an order that a stream might give."""
    settings = {"max_new_tokens": [9, 5], "ignore_eos": True, "routes": True}
    groups = client.generate([PROMPT, PROMPT[:2]], n=n, **settings)
    return [cut(rollout, 2) for group in groups for rollout in group][::-1]


def lengths(client, rollouts, **limit):
    resumed = client.resume(rollouts, ignore_eos=True, **limit)
    return [len(rollout.token_ids) for rollout in resumed]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", [1, 2])
def test_resume_gives_each_rollout_its_own_limit_however_it_is_spelled(chatty, n):
    client, expected = chatty.client, [5] * n + [9] * n
    partial = cut_backwards(client, n)
    assert lengths(client, partial, max_new_tokens=[9, 5]) == expected
    assert lengths(client, partial, max_new_tokens=np.array(expected)) == expected
    assert lengths(client, partial) == expected
    assert lengths(client, partial[n:], max_new_tokens=[9, 5]) == [9] * n

    [longer] = client.resume(partial[:1], max_new_tokens=7, ignore_eos=True)
    assert lengths(client, [cut(longer, 3)]) == [7]


def test_new_limits_are_never_misread_in_silence(chatty):
    client = chatty.client
    pairs, singles = cut_backwards(client, 2), cut_backwards(client, 1)
    assert lengths(client, pairs, max_new_tokens=[4, 3]) == [3, 3, 4, 4]
    with refused("INVALID_ARGUMENT", "3 entries for 4 rollouts of 2 prompts"):
        lengths(client, pairs, max_new_tokens=[4, 3, 3])
    with pytest.warns(UserWarning, match="one entry per rollout") as caught:
        assert lengths(client, singles, max_new_tokens=[4, 3]) == [4, 3]
    assert caught[0].filename == __file__
    with refused("INVALID_ARGUMENT", "rollout 0 does not record its limit"):
        lengths(client, [replace(singles[0], requested_tokens=None)])


def test_a_stop_string_may_span_the_seam(chatty):
    settings = {"max_new_tokens": 60, "ignore_eos": True}
    [[whole]] = chatty.client.generate(["sheep"], seed=3, routes=True, **settings)
    stop, end = spanning_stop(chatty.tokenizer, whole.token_ids)
    [rollout] = chatty.client.resume([cut(whole, end - 1)], stop=stop, **settings)
    assert (rollout.token_ids, rollout.finish_reason) == (whole.token_ids[:end], "stop")
    assert rollout.text == chatty.tokenizer.decode(rollout.token_ids, skip_special_tokens=True)
