"""A stream's own abort, whole groups, carried rollouts, and tokens as they are drawn."""

import asyncio
import io
import threading
from collections import defaultdict

import numpy as np
import pytest

from sampler import api
from sampler.frontend.token_stream import TokenStream
from tests.checks import refused
from tests.episodes.cases import PROMPT, assert_begins_with, assert_follows, cut
from tests.servers import wait_until
from tests.serving.test_text import completion_of, spanning_stop
from trainer_bridge import AsyncSamplerClient, Rollout, TokenDelta

LONG = {"max_new_tokens": 1000, "ignore_eos": True, "routes": True}
SHORT = {"max_new_tokens": 8, "ignore_eos": True, "routes": True}


def test_abort_ends_its_own_call_however_soon_it_comes(agent, client):
    bystander = client.stream([PROMPT], **LONG | {"max_new_tokens": 60})
    for _ in range(20):
        stream = client.stream(["goats " * 20, PROMPT], n=2, **LONG)
        stream.abort()
        assert [rollout.finish_reason for rollout in stream] == ["abort"] * 4
        stream.abort()  # After the end it does nothing.
    assert next(bystander).finish_reason == "length"


def test_another_thread_can_abort_a_stream_that_is_being_read(agent, client):
    before, stream = client.status().generated_tokens, client.stream([PROMPT], n=2, **LONG)

    def abort():
        wait_until(lambda: client.status().generated_tokens > before + 6)
        stream.abort()

    (thread := threading.Thread(target=abort)).start()
    rollouts = list(stream)
    thread.join()
    assert [(r.finish_reason, bool(r.token_ids)) for r in rollouts] == [("abort", True)] * 2
    assert_follows(rollouts[0], agent.models[0])


def test_abort_reaches_a_call_that_waits_behind_a_sync(agent, client):
    running = client.stream([PROMPT], n=8, **LONG)
    wait_until(lambda: client.status().running)
    sync = threading.Thread(
        target=client.sync_weights, args=agent.models[1:], kwargs={"mode": "wait"}
    )
    sync.start()

    def held():
        stream = client.stream([PROMPT], **LONG)
        wait_until(lambda: (status := client.status()).running + status.waiting == 9)
        stream.abort()
        return not next(stream).token_ids and client.status().state == "updating"

    wait_until(held)
    running.abort()
    sync.join()
    assert {rollout.finish_reason for rollout in running} == {"abort"}


def test_groups_come_whole_and_as_soon_as_they_end(client):
    stream = client.stream_groups([PROMPT] * 3, n=3, **LONG | {"max_new_tokens": [1000, 20, 2]})
    groups = [next(stream), next(stream)]
    stream.abort()
    groups += stream
    places = [[(r.prompt_index, r.sample_index) for r in group] for group in groups]
    assert places == [[(index, sample) for sample in range(3)] for index in (2, 1, 0)]
    assert [group[0].finish_reason for group in groups] == ["length", "length", "abort"]


def test_partial_rollouts_and_next_turns_run_beside_fresh_prompts(agent, client):
    [old] = client.generate([PROMPT], n=3, temperature=2, seed=1, **SHORT)
    done, carried = old[0], [cut(old[2], 3), old[0], cut(old[1], 0)]
    entries = [done, carried, "goats", (old[1], " the barn"), [(old[0], [4]), (old[0], None)]]
    settings = {**SHORT, "n": 2, "seed": 9, "max_new_tokens": 5}
    groups = client.generate(entries, **settings)

    def tokens(group):
        return [rollout.token_ids for rollout in group]

    assert tokens(groups[0]) == [done.token_ids]
    assert tokens(groups[1]) == tokens([old[2], old[0], old[1]])
    assert tokens(groups[2]) == tokens(client.generate(["goats"] * 3, **settings)[2])
    turns = client.extend([old[1], old[0]], [" the barn", [4]], max_new_tokens=5, ignore_eos=True)
    assert tokens(groups[3] + groups[4]) == tokens([*turns, old[0]])
    assert_begins_with(groups[1][0], carried[0])
    for index, group in enumerate(groups):
        for rollout in group:
            assert rollout.prompt_index == index
            assert_follows(rollout, agent.models[0])

    async def streamed():
        async with AsyncSamplerClient(agent.server.address) as other:
            return [group async for group in other.stream_groups(entries, **settings)]

    assert sorted(map(tokens, asyncio.run(streamed()))) == sorted(map(tokens, groups))
    flat = [rollout for group in groups for rollout in group]
    assert sorted(tokens(client.stream(entries, **settings))) == sorted(tokens(flat))


def test_rollouts_that_do_not_fit_a_stream_are_named(client):
    [[bare]] = client.generate([PROMPT], max_new_tokens=2)
    with refused("INVALID_ARGUMENT", "prompt 1 .* without routes=True"):
        client.stream([PROMPT, bare], routes=True)
    with refused("INVALID_ARGUMENT", "prompt 0: a group holds only rollouts and tuples"):
        client.stream([[bare, "text"]])


def test_a_progress_bar_counts_rollouts_on_a_terminal(client, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    [group] = client.generate([PROMPT], n=3, **SHORT)
    assert not terminal.getvalue()
    client.extend(group, ["goats", None, "sheep"], progress=True)
    assert "3/3" in terminal.getvalue()
    assert len(client.score(group[:2], progress=True)) == 2
    assert "2/2" in terminal.getvalue()


def follow(items):
    """Checks the deltas against their rollouts. Returns each rollout with its streamed count."""
    tokens, logprobs, ended = defaultdict(list), defaultdict(list), {}
    for item in items:
        key = item.prompt_index, item.sample_index
        assert key not in ended
        if isinstance(item, TokenDelta):
            assert item.start == len(tokens[key]) and item.token_ids
            tokens[key] += item.token_ids
            logprobs[key] += item.logprobs.tolist()
        else:
            ended[key] = item, (count := len(tokens[key]))
            turn = slice(item.turn_start, item.turn_start + count)
            assert item.token_ids[turn] == tokens[key]
            np.testing.assert_allclose(item.logprobs[turn], logprobs[key], atol=1e-5)
    return [ended[key] for key in sorted(ended)]


def test_tokens_stream_while_their_rollouts_run(agent, client):
    [[first]] = client.generate([PROMPT], **SHORT)

    async def streamed():
        async with AsyncSamplerClient(agent.server.address) as other:
            items, seen = [], set()
            stream = other.stream_tokens([first, (first, "goats"), PROMPT], n=2, **LONG)
            async for item in stream:
                items.append(item)
                if isinstance(item, TokenDelta) and item.start > 5:
                    seen.add((item.prompt_index, item.sample_index))
                    if len(seen) == 3:
                        await stream.abort()
            return items

    unchanged, *running = follow(asyncio.run(streamed()))
    assert unchanged == (first, 0)
    assert [(r.finish_reason, count > 5) for r, count in running] == [("abort", True)] * 3


def test_no_streamed_token_completes_or_follows_a_stop_string(agent, client):
    settings = {**LONG, "seed": [3]}
    [[whole]] = client.generate(["sheep"], **settings | {"max_new_tokens": 200})
    stop, end = spanning_stop(agent.tokenizer, whole.token_ids)
    counts = []
    for _ in range(3):
        [(rollout, count)] = follow(client.stream_tokens(["sheep"], stop=stop, **settings))
        assert (rollout.token_ids, rollout.finish_reason) == (whole.token_ids[:end], "stop")
        counts.append(count)
    assert 0 < max(counts) < end
    assert all(
        isinstance(item, Rollout) for item in client.stream(["sheep"], stop=stop, **settings)
    )


@pytest.mark.parametrize(
    ("redrawn", "reason", "sent", "outcome"),
    [
        ([1, 2, 3, 4, 5], "length", [3, 4, 5], "length"),
        ([1, 2, 9, 9], "length", [9, 9], "length"),
        ([1, 9, 3, 4], "length", [], "error"),
        ([1], "abort", [3], "abort"),
        ([1], "stop", [3], "error"),
    ],
)
def test_tokens_that_a_fleet_draws_again_are_never_sent_twice(redrawn, reason, sent, outcome):
    stream = TokenStream(lambda: None)

    def draw(tokens, first=0):
        for at, token in enumerate(tokens, first):
            stream.put([api.TokenDelta(0, 0, at, [token], logprobs=[-token])])

    draw([1, 2])
    assert [delta.token_ids for delta in stream.take()] == [[1, 2]]
    draw([3], first=2)
    draw(redrawn)
    later = [(d.start, d.token_ids, d.logprobs) for d in stream.take()]
    assert later == [(2, sent, [-token for token in sent])] * bool(sent)
    completion = api.Completion(**vars(completion_of(redrawn)) | {"finish_reason": reason})
    stream.end([completion])
    draw([7], first=len(redrawn))
    assert not stream.take()
    assert stream.check(completion).finish_reason == outcome


def test_a_slow_reader_gets_its_tokens_in_batches_of_bounded_size():
    stream, tokens = TokenStream(lambda: None), list(range(50_000))
    stream.put([api.TokenDelta(0, n, 0, tokens, logprobs=[0.0] * len(tokens)) for n in range(2)])
    received = defaultdict(list)
    while stream.has_unsent():
        deltas = stream.take()
        assert sum(len(delta.token_ids) for delta in deltas) <= 32_768
        for delta in deltas:
            received[delta.sample_index] += delta.token_ids
    assert received == {0: tokens, 1: tokens}
