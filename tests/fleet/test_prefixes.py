"""Work goes to the replica that has its prefix."""

import asyncio
import random
from dataclasses import replace

import pytest

from benchmarks.dispatch import Machine, simulate
from benchmarks.recordings import Call, Recording
from sampler.api import GroupRequest
from sampler.fleet.dispatch import Dispatcher
from sampler.fleet.prefixes import EMPTY, PAGE, PrefixIndex
from sampler_kernels import operands
from tests.fleet.test_dispatch import INFO, Caller, simulated_replica

SLOW = pytest.mark.slow


def test_the_index_finds_shared_pages_and_whole_earlier_texts():
    assert PAGE == operands.PAGE
    rng, index, added = random.Random(0), PrefixIndex(10**6), [([], False)]
    index.add(EMPTY)
    for _ in range(200):
        start = rng.choice(added)[0][: rng.choice([None, rng.randrange(300)])]
        more = rng.choices(range(3), k=rng.choice([0, 1, 30, PAGE, -len(start) % PAGE]))
        tokens, prefix = start + more, EMPTY + start + more
        ends = range(0, len(tokens) + 1, PAGE)
        pages = max(end for end in ends for text, _ in added if text[:end] == tokens[:end])
        whole = [(len(text), ended) for text, ended in added if text == tokens[: len(text)]]
        assert index.match(prefix, tokens) == max((pages, False), *whole)
        added.append((tokens, rng.random() < 0.5))
        index.add(prefix, ended=added[-1][1])


def test_the_index_is_bounded_and_keeps_what_is_in_use():
    index, popular = PrefixIndex(10 * PAGE), list(range(200))
    for number in range(1000):
        index.add(EMPTY + popular + [number] * 70, ended=True)
    assert len(index) <= 44
    for number, tokens in (0, 192), (999, 270):
        text = popular + [number] * 99
        assert index.match(EMPTY + text, text).tokens == tokens
    index.add(EMPTY + (endless := [7] * 100_000))
    assert len(index) <= 44 and index.match(EMPTY + endless, endless).tokens == 21 * PAGE


def episodes(groups, turns, shared):
    rng = random.Random(0)

    def text(length):
        return rng.choices(range(1, 1000), k=length)

    def episode():
        return [(text(100 * bool(i)), [*text(rng.randint(4, 12)), 0]) for i in range(turns)]

    system = text(shared)
    calls = [Call(system + text(400), i, [episode() for _ in range(4)]) for i in range(groups)]
    return Recording("episodes", calls, 0, 16)


@pytest.mark.parametrize(
    ("shared", "max_running"),
    [(256, 512), pytest.param(0, 512, marks=SLOW), pytest.param(256, 8, marks=SLOW)],
)
def test_a_fleet_prefills_little_more_than_one_server_and_uses_both_replicas(shared, max_running):
    """Each sample and each turn is a call of its own."""
    work, machine = episodes(12, 3, shared), Machine(2**16, max_running)
    one, two = (asyncio.run(simulate(work, machine, [1] * n, singly=True)) for n in (1, 2))
    assert two.prompt_tokens <= 1.05 * one.prompt_tokens
    assert two.seconds < 0.9 * one.seconds


def finished_turn(dispatcher, replicas, prompt):
    """Returns a next turn."""
    caller = Caller([request := GroupRequest(prompt=prompt, seed=0, max_new_tokens=2)])
    dispatcher.submit(caller.job)
    while not caller.done:
        for each in replicas:
            each.engine.advance(random.Random(1))
    return replace(request, prompt=[*prompt, *caller.done[0].token_ids.tolist(), 3])


def test_a_next_turn_passes_the_queue_but_a_sibling_does_not():
    async def main():
        replicas = [simulated_replica(), simulated_replica()]
        replicas[0].prefixes, dispatcher = PrefixIndex(4096), Dispatcher(replicas, INFO)
        turn = finished_turn(dispatcher, replicas, [1] * 70)
        others = [GroupRequest(prompt=[2, i], seed=0, max_new_tokens=2) for i in range(50)]
        for requests in others, [replace(turn, prompt=[1] * 70), turn]:
            dispatcher.submit(Caller(requests).job)
        assert [each.rollouts for each in replicas] == [17, 16]
        assert list(replicas[0].engine.jobs)[-1].requests == [turn]

    asyncio.run(main())


@pytest.mark.parametrize(("synced", "rollouts"), [(False, [3, 0]), (True, [2, 1])])
def test_a_sync_leaves_only_the_prefixes_of_unfinished_groups(synced, rollouts):
    async def main():
        replicas = [simulated_replica(), simulated_replica()]
        dispatcher = Dispatcher(replicas, INFO)
        turn = finished_turn(dispatcher, replicas, [1] * 70)
        dispatcher.submit(Caller([running := replace(turn, prompt=[2] * 70)]).job)
        if synced:
            dispatcher.resume()
        dispatcher.submit(Caller([running, turn]).job)
        assert [each.rollouts for each in replicas] == rollouts

    asyncio.run(main())
