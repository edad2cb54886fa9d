import itertools
import random
import sys
from dataclasses import replace

import pytest

from sampler.api import GroupRequest, ScoreRequest
from sampler.cache.kinds import ChunkCache, FullCache, RecurrentCache, WindowCache
from tests.scheduling.simulation import Outline, Simulation, check_record, random_request

LAYOUTS = {
    "full": [FullCache()],
    "window and full": [WindowCache(6), FullCache()],
    "chunks and full": [ChunkCache(8), ChunkCache(8), FullCache()],
    "no full layer": [WindowCache(2), ChunkCache(10)],
    "recurrent": [FullCache()],
}
RECURRENT = RecurrentCache(pages=3, interval=2)


@pytest.mark.parametrize(
    ("layout", "seed", "drafts"),
    [
        pytest.param(name, seed, 0, marks=[pytest.mark.slow] * (name != "full" and seed >= 4))
        for name in LAYOUTS
        for seed in range(40 if name in ("full", "recurrent") else 10)
    ]
    + [
        pytest.param(name, seed, [1, 3, 7][seed % 3], marks=[pytest.mark.slow] * (seed >= 3))
        for name in LAYOUTS
        for seed in range(16)
    ],
)
def test_random_arrivals_cancellations_and_preemptions_leak_no_page_and_spoil_no_record(
    layout, seed, drafts
):
    rng = random.Random(seed)
    pages, limits = rng.choice([12, 20, 60]), rng.choice([(1, 1), (3, 5), (8, 8), (16, 64)])
    limits = (limits[0], 4 * limits[1]) if drafts else limits
    simulation = Simulation(
        pages, *limits, seed % 5 > 0, LAYOUTS[layout], drafts, 0.6 + seed % 2,
        recurrent=RECURRENT if layout == "recurrent" else None,
    )  # fmt: skip
    scheduler, jobs, cancelled = simulation.scheduler, {}, set()
    for _ in range(300):
        event = rng.random()
        if event < 0.1:
            requests = [random_request(rng) for _ in range(rng.randint(1, 3))]
            if event < 0.03 and isinstance(last := requests[-1], GroupRequest):
                others = {"seed": 99, "n": 2, "routes_from": 0, "max_new_tokens": rng.randrange(4)}
                requests.append(replace(last, **others))
            jobs[simulation.submit(*requests)] = requests
        elif event < 0.14 and jobs:
            cancelled.add(job := rng.choice(list(jobs)))
            scheduler.cancel(job)
        elif event < 0.15:
            simulation.settle()
            for job in list(scheduler.jobs):
                scheduler.abort(job)
        elif event < 0.17:
            simulation.settle()
            scheduler.reset_cache()
            simulation.version += 1
        elif event < 0.4 and jobs and simulation.done[job := rng.choice(list(jobs)[-4:])]:
            completion = rng.choice(simulation.done[job][-2:])
            request = jobs[job][completion.request_index]
            if isinstance(request, GroupRequest) and len(request.prompt) < 20:
                request = next_turn(request, completion, [2] * rng.randrange(3))
                request = replace(request, n=rng.choice([1, 3]), max_new_tokens=2)
                jobs[simulation.submit(request)] = [request]
        simulation.step()
        simulation.check_pages()
    simulation.drain()

    simulation.check_pages()
    assert scheduler.kv_cache.used_tokens == 0
    assert bool(scheduler.totals.accepted_tokens) == bool(drafts)
    for job, requests in jobs.items():
        samples = [(c.request_index, c.sample_index) for c in simulation.done[job]]
        assert len(set(samples)) == len(samples)
        assert job in cancelled or len(samples) == sum(getattr(r, "n", 1) for r in requests)
        for completion in simulation.done[job]:
            check_record(requests[completion.request_index], completion)


def tokens_by_sample(simulation, job):
    simulation.drain()
    return {c.sample_index: c.token_ids.tolist() for c in simulation.done[job]}


def test_preemption_changes_no_token():
    request = GroupRequest(prompt=[1, 2, 3, 4, 5], seed=1, n=6, max_new_tokens=20)
    roomy, tight = Simulation(100), Simulation(14)
    assert tokens_by_sample(tight, tight.submit(request)) == tokens_by_sample(
        roomy, roomy.submit(request)
    )
    assert tight.scheduler.totals.preemptions > roomy.scheduler.totals.preemptions == 0


def test_a_group_computes_its_prompt_once_and_a_repeat_finds_it_cached():
    simulation, request = (
        Simulation(100),
        GroupRequest(prompt=[3] * 42, seed=0, n=8, max_new_tokens=5),
    )
    tokens_by_sample(simulation, simulation.submit(request))
    assert simulation.scheduler.totals.computed_tokens == 42 + 8 * 4
    tokens_by_sample(simulation, job := simulation.submit(request))
    assert [completion.cached_tokens for completion in simulation.done[job]] == [40] * 8


@pytest.mark.parametrize(("cache", "prefills"), [(True, 1), (False, 4)])
def test_calls_that_wait_together_compute_the_same_prompt_once(cache, prefills):
    simulation, group = Simulation(100, cache=cache), GroupRequest(prompt=[3] * 40, seed=0, n=2)
    requests = [
        replace(group, seed=i, max_new_tokens=1 + i, routes=i > 0, routes_from=i) for i in range(4)
    ]
    jobs = [simulation.submit(request) for request in requests]
    simulation.drain()
    assert simulation.scheduler.totals.computed_tokens == prefills * 40 + 2 * (1 + 2 + 3)
    assert [completion.prompt_routes for completion in simulation.done[jobs[0]]] == [None, None]
    for job, request in zip(jobs[1:], requests[1:], strict=True):
        first, second = simulation.done[job]
        check_record(request, second)
        assert first.prompt_routes is second.prompt_routes
        assert first.cached_tokens == second.cached_tokens == 39 * cache


def unknown_lengths(seed, groups=24, limit=400):
    """Rollouts that end at an unforeseen point, far short of their limit or at it."""
    rng = random.Random(seed)
    return [
        GroupRequest(
            prompt=[rng.randrange(5) for _ in range(rng.randint(5, 30))], seed=index, n=4,
            max_new_tokens=limit, stop_token_ids=frozenset([0]),
        )
        for index in range(groups)
    ]  # fmt: skip


@pytest.mark.parametrize("seed", range(3))
def test_the_pool_stays_full_while_work_waits_and_little_is_recomputed(seed):
    simulation = Outline(600, 256, 512, rarity=100)
    simulation.submit(*unknown_lengths(seed, limit=128))
    simulation.drain()
    used, totals = simulation.used_while_waiting, simulation.scheduler.totals
    assert len(used) > 50 and min(used) > 0.9
    assert 0 < totals.recomputed_tokens < totals.generated_tokens / 2


@pytest.mark.parametrize("max_running", [16, 256])
@pytest.mark.parametrize("head_start", [0, 1, 150])
def test_a_small_call_does_not_wait_for_a_large_one(max_running, head_start):
    simulation = Outline(300, max_running, 512)
    simulation.submit(GroupRequest(prompt=[1] * 9, seed=0, n=512, max_new_tokens=400))
    for _ in range(head_start):
        simulation.step()
    small = simulation.submit(GroupRequest(prompt=[2] * 30, seed=0, max_new_tokens=4))
    for _ in range(5):
        simulation.step()
    assert [len(completion.token_ids) for completion in simulation.done[small]] == [4]


def test_large_calls_take_turns():
    simulation = Outline(300, 16, 512, rarity=30)
    first = simulation.submit(*unknown_lengths(0, groups=60))
    simulation.step()
    second = simulation.submit(*unknown_lengths(1, groups=20))
    while second in simulation.scheduler.jobs:
        simulation.step()
    assert 60 <= len(simulation.done[first]) <= 120


@pytest.mark.parametrize("size", [1, 4])
def test_an_endless_stream_of_calls_starves_none(size):
    simulation = Outline(100, 4, 64, rarity=10)
    large = simulation.submit(*unknown_lengths(0, groups=8, limit=40))
    stream = []
    for step in range(2000):
        if len(simulation.scheduler.jobs) < 6:
            request = GroupRequest(prompt=[step] * 5, seed=0, n=size, max_new_tokens=20)
            stream.append(simulation.submit(request))
        simulation.step()
    assert len(simulation.done[large]) == 32
    assert all(simulation.done[job] for job in stream[:-20]) and len(stream) > 40


def next_turn(request, completion, given):
    prompt = [*request.prompt, *completion.token_ids.tolist(), *given]
    return replace(request, prompt=prompt, n=1, first_sample=completion.sample_index)


def test_episodes_that_share_their_history_all_run_at_once():
    simulation = Outline(200, 64, 512)
    first = GroupRequest(prompt=[1] * 400, seed=0, n=16, max_new_tokens=8)
    job = simulation.submit(first)
    simulation.drain()
    simulation.submit(*(next_turn(first, done, [2] * 6) for done in simulation.done[job]))
    simulation.step()
    assert len(simulation.scheduler.running) == 16


def test_an_episode_keeps_its_place_and_its_pages_in_a_busy_pool():
    simulation = Outline(400, 256, 512)
    request = GroupRequest(prompt=[1] * 30, seed=0, max_new_tokens=8)
    job = simulation.submit(request)
    for turn in range(6):
        for _ in range(12):  # Its turn, and a tool's delay.
            simulation.step()
        [completion] = simulation.done[job]
        # Only the tool's 3 tokens and the last one drawn have no KV yet.
        assert turn == 0 or completion.cached_tokens == len(request.prompt) - 3 - 1
        job = simulation.submit(request := next_turn(request, completion, [2] * 3))
        if turn == 0:
            crowd = [
                GroupRequest(prompt=[9, i, 9] * 11, seed=0, max_new_tokens=5) for i in range(900)
            ]
            simulation.submit(*crowd)
    assert simulation.scheduler.waiting


def test_an_episode_outlives_a_colder_sequence_that_ended_after_it():
    simulation = Outline(40)

    def run(request):
        job = simulation.submit(request)
        simulation.drain()
        return simulation.done[job][0]

    first = GroupRequest(prompt=[1] * 30, seed=0, max_new_tokens=4)
    second = next_turn(first, run(first), [2] * 4)
    third = next_turn(second, run(second), [2] * 4)
    for token in (3, 4):
        run(GroupRequest(prompt=[token] * 90, seed=0, max_new_tokens=1))
    assert run(third).cached_tokens == 41


def test_the_last_of_a_batch_take_turns_so_that_few_run_alone(monkeypatch):
    def run(first_turn):
        for module in ("sequence", "scheduler"):
            monkeypatch.setattr(f"sampler.scheduling.{module}.FIRST_TURN", first_turn)
        simulation = Simulation(100, 32, 64)
        request = GroupRequest(prompt=[1], seed=0, n=12, max_new_tokens=64, routes=True)
        job = simulation.submit(request)
        tokens = tokens_by_sample(simulation, job)
        for completion in simulation.done[job]:
            check_record(request, completion)
        return tokens, simulation.scheduler.totals

    (tokens, turns), (expected, in_order) = run(8), run(2048)
    assert tokens == expected and turns.steps < in_order.steps
    assert turns.recomputed_tokens < 2 * turns.generated_tokens


def test_a_score_fills_its_steps():
    simulation = Simulation(100, max_running=2, max_tokens=64)
    job = simulation.submit(request := ScoreRequest(tokens=[1, 2, 3] * 43))
    simulation.drain()
    check_record(request, *simulation.done[job])
    assert simulation.scheduler.totals.steps == 2


def test_a_high_limit_does_not_keep_short_rollouts_waiting():
    simulation, widest = Simulation(60, max_running=16), 0
    simulation.submit(
        GroupRequest(prompt=[1], seed=0, n=200, max_new_tokens=200, stop_token_ids=frozenset([5]))
    )
    while simulation.scheduler.waiting:
        simulation.step()
        widest = max(widest, len(simulation.scheduler.running))
    assert widest >= 10


@pytest.mark.parametrize("kind", [WindowCache(8), ChunkCache(8)])
def test_layers_that_free_their_pages_nearly_double_the_long_rollouts_that_run_at_once(kind):
    def widest(groups):
        simulation = Outline(500, 32, 64, groups=groups)
        job = simulation.submit(GroupRequest(prompt=[1], seed=0, n=32, max_new_tokens=190))
        for _ in range(191):
            simulation.step()
        return len(simulation.done[job])

    assert widest([kind, FullCache()]) >= 1.8 * widest([FullCache(), FullCache()])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_next_turn_finds_the_last_one_cached_with_its_routes(layout):
    simulation = Simulation(100, groups=LAYOUTS[layout])
    first = GroupRequest(prompt=[3] * 21, seed=0, max_new_tokens=30)
    history = first.prompt + tokens_by_sample(simulation, simulation.submit(first))[0]
    second = GroupRequest(prompt=[*history, 1], seed=0, max_new_tokens=3, routes=True)
    tokens_by_sample(simulation, job := simulation.submit(second))
    [completion] = simulation.done[job]
    assert completion.cached_tokens == 50
    check_record(second, completion)


def lines_run(action):
    lines = itertools.count()

    def trace(*_):
        next(lines)
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return next(lines)


def test_cancelling_waiting_calls_takes_work_in_proportion_to_their_number():
    def work(count):
        simulation = Simulation(10)
        jobs = [simulation.submit(GroupRequest(prompt=[1], seed=0)) for _ in range(count)]
        lines = lines_run(lambda: [simulation.scheduler.cancel(job) for job in jobs])
        assert not simulation.scheduler.waiting
        return lines

    assert work(400) <= 4 * work(100)


def test_admitting_and_stepping_take_work_in_proportion_to_the_sequences():
    def work(count):
        simulation = Outline(3 * count, count, 8 * count)

        def run():
            for index in range(count):
                simulation.submit(GroupRequest(prompt=[index] * 5, seed=0, max_new_tokens=3))
            simulation.drain()

        lines = lines_run(run)
        assert simulation.scheduler.totals.steps == 3
        return lines

    assert work(4096) <= 16.2 * work(256)
