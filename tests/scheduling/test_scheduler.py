"""The scheduler against a simulated device, whose every output depends on the KV that it reads."""

import random
from collections import Counter

import numpy as np
import pytest

from sampler.scheduling.pages import PagePool
from sampler.scheduling.plan import StepResult
from sampler.scheduling.requests import GroupRequest, ScoreRequest
from sampler.scheduling.route_log import RouteLog
from sampler.scheduling.scheduler import Scheduler
from sampler.scheduling.sequence import Job

PAGE, VOCABULARY = 4, 6


def fingerprint(version, context):
    return hash((version, *context)) % 30_000


class Simulation:
    """The engine's loop. A position's route and log-probability fingerprint its whole context."""

    def __init__(self, pages, max_running=8, max_tokens=16, cache=True):
        self.limits = max_running, max_tokens
        self.scheduler = Scheduler(
            PagePool(pages, PAGE), RouteLog(pages, PAGE, 1, 1, 2**15),
            max_running=max_running, max_tokens=max_tokens, cache=cache,
        )  # fmt: skip
        self.kv = np.full((pages, PAGE, 2), -1)  # the token, and the version that wrote it
        self.version, self.drawn, self.in_flight, self.done = 0, [], None, {}

    def submit(self, *requests):
        job = Job(None)
        for index, request in enumerate(requests):
            job.add(index, request, max_model_len=1000)
        self.done[job] = []
        self.scheduler.add(job)
        return job

    def step(self):
        if self.scheduler.short_of_pages():
            self.settle()
        step = self.scheduler.schedule()
        launched = step and (step, plan := step.plan(), self.compute(plan))
        self.settle()
        self.in_flight = launched

    def settle(self):
        if self.in_flight:
            self.scheduler.record(*self.in_flight, self.version)
        self.in_flight = None
        for job, completions in self.scheduler.take_ended().items():
            self.done[job] += completions

    def compute(self, plan):
        assert len(plan.draw_rows) <= self.limits[0] and len(plan.tokens) <= self.limits[1]
        assert len(set(plan.slots)) == len(plan.slots)
        tokens = [token if token >= 0 else self.drawn[-1 - token] for token in plan.tokens]
        self.kv.reshape(-1, 2)[plan.slots] = [(token, self.version) for token in tokens]
        prints = []
        for offset, position in zip(
            np.repeat(plan.page_offsets, plan.counts), plan.positions, strict=True
        ):
            table = plan.pages[offset : offset + position // PAGE + 1]
            context, versions = self.kv[table].reshape(-1, 2)[: position + 1].T
            assert (versions == self.version).all()
            prints.append(fingerprint(self.version, context.tolist()))
        for source, target in plan.page_copies:
            self.kv[target] = self.kv[source]
        prints = np.array(prints, np.int16)
        free = (plan.keys % 997 + prints[plan.draw_rows]) % VOCABULARY
        self.drawn = np.where(plan.targets < 0, free, plan.targets)
        logprobs = -prints[plan.draw_rows].astype(np.float32)
        return StepResult(self.drawn, logprobs, self.drawn, prints[:, None, None])

    def drain(self):
        for _ in range(20_000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return self.settle()
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def check_pages(self):
        pool = self.scheduler.pool
        held = Counter(page for sequence in self.scheduler.running for page in sequence.pages)
        assert pool.holders == [held[page] for page in range(pool.count)]
        assert pool.available == pool.count - len(held)


def check_record(request, completion):
    scoring = isinstance(request, ScoreRequest)
    prompt = request.tokens[:1] if scoring else request.prompt
    new, versions = completion.token_ids.tolist(), completion.versions.tolist()
    tokens, routes = prompt + new, completion.routes[:, 0, 0].tolist()
    expected = [fingerprint(v, tokens[: len(prompt) + i]) for i, v in enumerate(versions)]
    assert (-completion.logprobs).tolist() == routes == expected
    assert completion.prompt_routes.shape == (len(prompt) - 1, 1, 1)
    if new:
        before = [fingerprint(versions[0], prompt[:end]) for end in range(1, len(prompt))]
        assert completion.prompt_routes[:, 0, 0].tolist() == before
    if scoring:
        assert len(set(versions)) <= 1
        assert tokens == request.tokens or completion.finish_reason == "abort"
        return
    assert not request.stop_token_ids.intersection(new[:-1])
    if completion.finish_reason == "stop":
        assert new[-1] in request.stop_token_ids
    elif completion.finish_reason == "length":
        assert len(new) == request.max_new_tokens


def random_request(rng):
    # Few distinct prompts, so that prefixes are shared.
    tokens = [(rng.randrange(2) if i % 7 == 6 else i % 3) for i in range(rng.randint(1, 24))]
    if rng.random() < 0.15:
        return ScoreRequest(tokens=tokens)
    return GroupRequest(
        prompt=tokens, seed=rng.randrange(99), n=rng.randint(1, 10), routes=True,
        max_new_tokens=rng.choice([0, 1, 2, 9, 24]),
        stop_token_ids=frozenset(rng.sample([5], rng.randrange(2))),
    )  # fmt: skip


@pytest.mark.parametrize("seed", range(40))
def test_random_arrivals_cancellations_and_preemptions_leak_no_page_and_spoil_no_record(seed):
    rng = random.Random(seed)
    simulation = Simulation(
        rng.choice([12, 20, 60]), *rng.choice([(1, 1), (3, 5), (8, 8), (16, 64)]), seed % 5 > 0
    )
    scheduler, jobs, cancelled = simulation.scheduler, {}, set()
    for _ in range(300):
        event = rng.random()
        if event < 0.1:
            requests = [random_request(rng) for _ in range(rng.randint(1, 3))]
            jobs[simulation.submit(*requests)] = requests
        elif event < 0.14 and jobs:
            cancelled.add(job := rng.choice(list(jobs)))
            for sequence in list(job.unfinished.values()):
                scheduler.drop(sequence)
            scheduler.purge_waiting()
        elif event < 0.15:
            simulation.settle()
            for sequence in [*scheduler.running, *scheduler.waiting]:
                scheduler.finish(sequence, "abort")
            scheduler.purge_waiting()
        elif event < 0.17:
            simulation.settle()
            scheduler.forget_kv()
            simulation.version += 1
        elif event < 0.4:
            scheduler.forecast.share = 0  # Admit too many.
        simulation.step()
        simulation.check_pages()
    simulation.drain()

    simulation.check_pages()
    assert scheduler.pool.available == scheduler.pool.count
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
