import itertools
import random
import sys

import pytest

from sampler.api import GroupRequest
from sampler.cache.kinds import ChunkCache, FullCache, WindowCache
from tests.scheduling.simulation import Simulation, check_record, random_request

LAYOUTS = {
    "full": [FullCache()],
    "window and full": [WindowCache(6), FullCache()],
    "chunks and full": [ChunkCache(8), ChunkCache(8), FullCache()],
    "no full layer": [WindowCache(2), ChunkCache(10)],
}


@pytest.mark.parametrize(
    ("layout", "seed"),
    [
        pytest.param(name, seed, marks=[pytest.mark.slow] * (name != "full" and seed >= 4))
        for name in LAYOUTS
        for seed in range(40 if name == "full" else 10)
    ],
)
def test_random_arrivals_cancellations_and_preemptions_leak_no_page_and_spoil_no_record(
    layout, seed
):
    rng = random.Random(seed)
    pages, limits = rng.choice([12, 20, 60]), rng.choice([(1, 1), (3, 5), (8, 8), (16, 64)])
    simulation = Simulation(pages, *limits, seed % 5 > 0, LAYOUTS[layout])
    scheduler, jobs, cancelled = simulation.scheduler, {}, set()
    for _ in range(300):
        event = rng.random()
        if event < 0.1:
            requests = [random_request(rng) for _ in range(rng.randint(1, 3))]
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
        elif event < 0.4:
            scheduler.forecast.share = 0  # Admit too many.
        simulation.step()
        simulation.check_pages()
    simulation.drain()

    simulation.check_pages()
    assert scheduler.kv_cache.used_tokens == 0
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
    tight.scheduler.forecast.share = 0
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


def test_rollouts_that_overflow_the_pool_queue_instead_of_being_recomputed():
    simulation = Simulation(60, max_running=16)
    simulation.submit(
        *(GroupRequest(prompt=[i] * 9, seed=i, n=4, max_new_tokens=40) for i in range(5))
    )
    simulation.drain()
    assert simulation.scheduler.totals.generated_tokens == 800
    assert simulation.scheduler.totals.recomputed_tokens == 0
    assert simulation.scheduler.totals.steps <= 800 / 3


def test_rollouts_that_end_early_teach_it_to_admit_more():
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
        simulation, most = Simulation(500, 32, 64, groups=groups), 0
        simulation.submit(GroupRequest(prompt=[1], seed=0, n=32, max_new_tokens=190))
        for _ in range(190):
            simulation.step()
            most = max(most, len(simulation.scheduler.running))
        assert simulation.scheduler.totals.preemptions == 0
        return most

    assert widest([kind, FullCache()]) >= 1.8 * widest([FullCache(), FullCache()])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_next_turn_finds_the_last_one_cached_with_its_routes(layout):
    simulation = Simulation(100, groups=LAYOUTS[layout])
    first = GroupRequest(prompt=[3] * 21, seed=0, max_new_tokens=30)
    history = first.prompt + tokens_by_sample(simulation, simulation.submit(first))[0]
    second = GroupRequest(prompt=[*history, 1], seed=0, max_new_tokens=3, routes=True)
    tokens_by_sample(simulation, job := simulation.submit(second))
    [completion] = simulation.done[job]
    assert completion.cached_tokens == 48
    check_record(second, completion)


def test_cancelling_waiting_calls_takes_work_in_proportion_to_their_number():
    def lines_run(count):
        simulation, lines = Simulation(10), itertools.count()
        jobs = [simulation.submit(GroupRequest(prompt=[1], seed=0)) for _ in range(count)]

        def trace(*_):
            next(lines)
            return trace

        sys.settrace(trace)
        try:
            for job in jobs:
                simulation.scheduler.cancel(job)
        finally:
            sys.settrace(None)
        assert not simulation.scheduler.waiting
        return next(lines)

    assert lines_run(400) <= 4 * lines_run(100)
