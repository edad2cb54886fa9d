"""Schedulers that share the work, each against a simulated device of its own."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest

from sampler.api import GroupRequest, Job
from sampler.scheduling import owners
from sampler.scheduling.owners import Owners
from tests.scheduling.simulation import Outline, Simulation, check_record, random_request
from tests.scheduling.test_scheduler import LAYOUTS, RECURRENT, next_turn


class Ranks:
    """The engine's loop."""

    def __init__(self, devices):
        self.devices, self.in_flight, self.done, self.moved = devices, None, defaultdict(list), 0
        self.owners = Owners([device.scheduler for device in devices])

    def submit(self, *requests):
        self.owners.add(job := Job(requests, lambda job, new: self.done[job].extend(new)))
        return job

    def step(self):
        steps = self.owners.schedule(self.before_a_move)
        results = [
            step and (device.speculate(step) if step.plan.drafts else device.compute(step.plan))
            for device, step in zip(self.devices, steps, strict=True)
        ]
        self.settle()
        self.in_flight = (steps, results) if any(steps) else None

    def before_a_move(self):
        self.moved += 1
        self.settle()

    def settle(self):
        if self.in_flight:
            self.owners.record(*self.in_flight, self.devices[0].version)
        self.in_flight = None
        self.owners.deliver()

    def drain(self):
        while self.owners.jobs:
            assert self.owners.totals.steps < 5000
            self.step()
        self.settle()

    @property
    def held(self):
        return [each.num_sequences for each in self.owners.schedulers]


def groups(count, n=4, length=5, **options):
    return [GroupRequest(prompt=[i] * length, seed=i, n=n, **options) for i in range(count)]


@pytest.mark.parametrize(
    ("layout", "seed"),
    [
        pytest.param(name, seed, marks=[pytest.mark.slow] * (seed >= 2))
        for name in LAYOUTS
        for seed in range(12)
    ],
)
def test_moves_amid_all_else_leak_no_page_and_spoil_no_record(layout, seed, monkeypatch):
    for name, eager in {"_CHECK_STEPS": 1, "_MAX_PATIENCE": 1, "_SLACK": 0}.items():
        monkeypatch.setattr(owners, name, eager)
    rng, drafts = random.Random(seed), 3 * (seed % 2)
    sizes = rng.choice([12, 20, 60]), *rng.choice([(3, 5), (8, 32), (16, 64)])
    options = {"drafts": drafts, "recurrent": RECURRENT if layout == "recurrent" else None}
    ranks = Ranks([Simulation(*sizes, groups=LAYOUTS[layout], **options) for _ in range(3)])
    jobs, cancelled = [], set()
    for _ in range(200):
        event = rng.random()
        if event < 0.12:
            jobs.append(ranks.submit(*(random_request(rng) for _ in range(rng.randint(1, 4)))))
        elif event < 0.15 and jobs:
            cancelled.add(job := rng.choice(jobs))
            ranks.owners.cancel(job)
        elif event < 0.17 and jobs:
            ranks.settle()
            ranks.owners.abort(rng.choice(jobs))
        elif event < 0.19:
            ranks.settle()
            for device in ranks.devices:
                device.scheduler.reset_cache()
                device.version += 1
        elif event < 0.25:
            ranks.owners.note_timing([rng.uniform(1, 4) for _ in range(3)], seconds=1)
        ranks.step()
        for device in ranks.devices:
            device.check_pages()
    ranks.drain()

    assert ranks.moved
    assert not any(each.kv_cache.used_tokens for each in ranks.owners.schedulers)
    for job in jobs:
        samples = [(c.request_index, c.sample_index) for c in ranks.done[job]]
        assert len(set(samples)) == len(samples)
        assert job in cancelled or len(samples) == sum(len(r.samples) for r in job.requests)
        for completion in ranks.done[job]:
            check_record(job.requests[completion.request_index], completion)


@pytest.mark.parametrize(
    ("times", "held"), [([1, 2.5, 1], [40, 16, 40]), ([1, 1.05, 1.09], [32, 32, 32])]
)
def test_shares_follow_speed_but_not_noise(times, held):
    ranks = Ranks([Outline(500, 64, 512) for _ in times])
    ranks.owners.note_timing(times, seconds=1)
    ranks.submit(*groups(24))
    assert ranks.held == held == ranks.owners.shares(96, 64)
    assert ranks.owners.shares(96, 32) == [32, 32, 32]


def test_one_short_timing_shifts_the_shares_only_a_little():
    ranks = Ranks([Outline(500, 64, 512) for _ in range(2)])
    ranks.owners.note_timing([1, 3], seconds=0.02)
    ranks.submit(*groups(22, n=1))
    assert ranks.held == [12, 10]


def test_running_groups_leave_a_rank_that_has_slowed():
    ranks = Ranks([Outline(2000, 64, 512) for _ in range(2)])
    ranks.submit(*groups(14, length=40, max_new_tokens=200))
    ranks.owners.note_timing([1, 2.5], seconds=1)
    for _ in range(20):  # Not before waiting has cost as much as a move would.
        ranks.step()
    assert ranks.held == [28, 28]
    for _ in range(100):
        ranks.step()
    assert (ranks.held, ranks.moved) == ([40, 16], 1)


def test_a_slow_ranks_pool_is_used_once_the_fast_ones_is_full():
    ranks = Ranks([Outline(100, 64, 512) for _ in range(2)])
    ranks.owners.note_timing([1, 100], seconds=1)
    ranks.submit(*groups(6, n=1, length=100, max_new_tokens=20))
    assert ranks.held == [6, 0]
    for _ in range(12):
        ranks.step()
    assert [len(each.running) for each in ranks.owners.schedulers] == [3, 3]
    assert not ranks.owners.totals.recomputed_tokens


def test_next_turns_find_their_kv_in_whatever_order_they_come():
    ranks = Ranks([Outline(2000, 64, 512) for _ in range(3)])
    job = ranks.submit(*groups(3, n=32, length=20, max_new_tokens=6))
    ranks.drain()
    before = ranks.owners.totals.computed_tokens
    ended = sorted(ranks.done[job], key=lambda completion: -completion.request_index)
    turns = [next_turn(job.requests[each.request_index], each, [7]) for each in ended]
    ranks.submit(*(replace(turn, n=1, max_new_tokens=1) for turn in turns))
    ranks.drain()
    assert ranks.owners.totals.computed_tokens - before == 96 * 2


def test_a_prefix_that_one_rank_has_does_not_draw_all_work_to_it():
    ranks = Ranks([Outline(2000, 64, 512) for _ in range(2)])
    [request] = groups(1, n=1, length=41, max_new_tokens=2)
    ranks.submit(request)
    ranks.drain()
    ranks.submit(*[request] * 160)
    assert 80 < ranks.held[0] <= 1.25 * 80 + 8
