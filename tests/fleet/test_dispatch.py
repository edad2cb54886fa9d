"""Decisions of the front end, against stand-ins for replicas that no real engine would be."""

import asyncio
import random
from collections import deque
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from sampler.api import EngineInfo, GroupRequest, Job
from sampler.fleet import balance
from sampler.fleet.dispatch import Dispatcher
from sampler.fleet.group import Group
from sampler.fleet.replica import History, Replica
from sampler.fleet.speed import StepTimes, relative_speeds
from tests.scheduling.simulation import VOCABULARY, Simulation, check_record, random_request

INFO = EngineInfo(
    folder="", vocab_size=VOCABULARY, eos_token_ids=frozenset(), max_model_len=1000, max_running=8,
    kv_tokens=240, num_experts=2**15, moe_layers=1, top_k=1, platform="", weights=None,
)  # fmt: skip


class SimulatedEngine:
    """A real scheduler behind a connection that holds messages back until `advance`."""

    def __init__(self):
        self.simulation = Simulation(60)
        self.scheduler = self.simulation.scheduler
        self.jobs, self.received, self.crashed = {}, set(), False
        self.inbound, self.outbound = deque(), deque()

    def submit(self, job):
        def send(callback):
            return callback and (lambda _, outputs: self.outbound.append((job, callback, outputs)))

        own = self.jobs[job] = Job(job.requests, send(job.on_completions), send(job.on_deltas))
        self.inbound.append(lambda: (self.received.add(job), self.scheduler.add(own)))

    def stop(self, job, deltas):
        own, [delta] = self.jobs[job], deltas
        self.inbound.append(
            lambda: self.scheduler.stop(own, delta.request_index, delta.sample_index)
        )

    def abort_job(self, job):
        own = self.jobs[job]
        self.inbound.append(lambda: self.scheduler.abort(own))

    def cancel(self, job):
        own = self.jobs.pop(job)
        self.inbound.append(lambda: self.scheduler.cancel(own))

    def has_received(self, job):
        return job in self.received

    def advance(self, rng):
        while self.inbound and rng.random() < 0.9:
            self.inbound.popleft()()
        self.simulation.step()
        while self.outbound and rng.random() < 0.95:
            job, callback, outputs = self.outbound.popleft()
            if job in self.jobs:
                callback(job, outputs)

    async def call(self, method):
        return self.status()

    def status(self):
        counts = {"running": len(self.scheduler.running), "waiting": len(self.scheduler.waiting)}
        return SimpleNamespace(
            kv_tokens=240, kv_tokens_used=0, **counts, **vars(self.scheduler.totals)
        )

    async def run(self):
        await asyncio.Future()


def simulated_replica(history=None, timeout=60):
    engine = SimulatedEngine()
    facts = SimpleNamespace(info=INFO, status=engine.status(), rebalances=False)
    return Replica(engine, facts, timeout, history or History())


class Caller:
    """Keeps a job's outputs. With `stops_at`, it stops, late, at that token in the deltas."""

    def __init__(self, requests, stops_at=None):
        self.done, self.streamed, self.stops, self.stops_at = [], {}, deque(), stops_at
        self.job = Job(requests, lambda _, ended: self.done.extend(ended), self.on_deltas)

    def on_deltas(self, _, deltas):
        for delta in deltas:
            tokens = self.streamed.setdefault((delta.request_index, delta.sample_index), [])
            assert delta.start <= len(tokens)
            tokens[delta.start :] = delta.token_ids
            if self.stops_at in tokens:
                self.stops.append(delta)


def on_one_engine(request):
    simulation = Simulation(200)
    job = simulation.submit(request)
    simulation.drain()
    return {each.sample_index: each.token_ids.tolist() for each in simulation.done[job]}


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 8)) for seed in range(25)]
)
def test_losses_moves_stops_and_aborts_lose_repeat_or_spoil_no_rollout(seed, monkeypatch):
    rng, callers, cancelled, aborted = random.Random(seed), [], set(), set()
    monkeypatch.setattr("sampler.fleet.dispatch.POLL_SECONDS", -1)

    async def simulate():
        replicas = [simulated_replica() for _ in range(rng.choice([2, 3]))]
        replicas[0].history.totals["drafted_tokens"] = seed % 2  # Moves then send bare prompts.
        dispatcher = Dispatcher(replicas, INFO)

        def disturb(event):
            if event < 0.06:
                requests = [random_request(rng) for _ in range(rng.randint(1, 4))]
                callers.append(Caller(requests, rng.choice([None, 4])))
                dispatcher.submit(callers[-1].job)
            elif event < 0.07 and callers:
                cancelled.add(caller := rng.choice(callers))
                dispatcher.cancel(caller.job)
            elif event < 0.08 and callers:
                aborted.update(chosen := rng.choice([callers, callers[-1:]]))
                dispatcher.abort([caller.job for caller in chosen])
            elif event < 0.1:
                index = rng.randrange(len(replicas))
                (lost := replicas[index]).lose("killed")
                lost.engine.crashed = rng.random() < 0.5
                dispatcher.reclaim(lost)
                assert (lost.rollouts, lost.tokens, lost.engine.jobs) == (0, 0, {})
                replicas[index] = simulated_replica(lost.history)
            elif event < 0.2:
                for each in replicas:
                    each.speed = rng.choice([0.3, 1, 3])

        for tick in range(2000):
            if tick < (250 if any(each.history.moved_rollouts for each in replicas) else 1000):
                disturb(rng.random())
            elif not any(each.rollouts or each.engine.inbound for each in replicas):
                break
            for each in replicas:
                each.engine.advance(rng)
                each.status = each.engine.status()
            for caller in callers:
                while caller.stops and rng.random() < 0.7:
                    dispatcher.stop(caller.job, [caller.stops.popleft()])
            dispatcher.rebalance()
        return replicas

    replicas = asyncio.run(simulate())
    for each in replicas:
        assert (each.rollouts, each.tokens) == (0, 0)
        assert not each.engine.jobs and not each.engine.scheduler.jobs
    assert sum(each.history.moved_rollouts for each in replicas) > 0
    for caller in callers:
        requests = caller.job.requests
        samples = sorted((each.request_index, each.sample_index) for each in caller.done)
        wanted = [(i, sample) for i, request in enumerate(requests) for sample in request.samples]
        assert samples == wanted or (caller in cancelled and len(set(samples)) == len(samples))
        unbroken = list(map(on_one_engine, requests))
        for each in caller.done:
            request, tokens = requests[each.request_index], each.token_ids.tolist()
            whole = unbroken[each.request_index][each.sample_index]
            assert tokens == whole[: len(tokens)]
            if each.finish_reason == "error":
                assert "replicas in turn" in each.error
                each = replace(each, finish_reason="abort")
            elif each.finish_reason == "abort":
                assert caller in aborted
            elif tokens != whole or (each.finish_reason == "stop" and caller.stops_at in tokens):
                assert each.finish_reason == "stop" and caller.stops_at in tokens
                each = replace(each, finish_reason="abort")
            check_record(request, each)


def test_a_group_is_sent_whole_if_its_replica_turns_stale_just_after_it_was_chosen(monkeypatch):
    def choose(group, ready, workload, choose=balance.choose):
        chosen = choose(group, ready, workload)
        for each in ready:
            each.current = False
        return chosen

    async def main():
        dispatcher = Dispatcher([replica := simulated_replica()], INFO)
        dispatcher.submit(caller.job)
        assert [job.requests for job in replica.engine.jobs] == [caller.job.requests]
        dispatcher.abort()
        while replica.rollouts:
            replica.engine.advance(random.Random(1))

    monkeypatch.setattr(balance, "choose", choose)
    caller = Caller([GroupRequest(prompt=[5], seed=0, n=2)])
    asyncio.run(main())
    assert [each.finish_reason for each in caller.done] == ["abort", "abort"]


def hung_fleet(receives):
    """Three replicas that never run a step. Only the third is given long enough to survive."""

    async def main():
        replicas = [simulated_replica(timeout=timeout) for timeout in (0.2, 0.2, 60)]
        dispatcher, sent = Dispatcher(replicas, INFO), []
        caller = Caller([GroupRequest(prompt=[5], seed=0, n=2)])
        dispatcher.submit(caller.job)
        for each in replicas[:2]:
            sent += [job.requests for job in each.engine.jobs]
            if receives:
                each.engine.inbound.popleft()()
            assert "ran no step" in await each.watch(lambda: False)
            dispatcher.reclaim(each)
        assert [each.alive for each in replicas] == [False, False, True]
        assert len(sent) == 2 and sent[0] == sent[1]
        return [each.rollouts for each in replicas], caller.done

    return asyncio.run(main())


def test_work_that_hangs_a_replica_is_redone_only_once():
    rollouts, done = hung_fleet(receives=True)
    assert rollouts == [0, 0, 0]
    assert [(c.sample_index, c.finish_reason) for c in done] == [(0, "error"), (1, "error")]


def test_work_is_not_blamed_for_replicas_that_never_received_it():
    assert hung_fleet(receives=False) == ([0, 0, 2], [])


def test_speed_does_not_depend_on_how_much_work_a_replica_had():
    fast, slow, unseen = StepTimes(), StepTimes(), StepTimes()
    # The fast one mostly ran large steps, and so ran fewer steps a second than the slow one.
    for pace, factor, sizes in (fast, 1, [256] * 9 + [4]), (slow, 1.5, [4] * 9 + [256]):
        for size in sizes:
            pace.record(500, 500 * size, 500 * factor * (1e-4 + 1e-5 * size))
    speeds = relative_speeds([fast, slow, unseen])
    assert speeds[0] / speeds[1] == pytest.approx(1.5, rel=0.01) and speeds[2] == 1


def replica(speed=1.0, rollouts=0, backlog=0, tokens=0, token_budget=10_000, fixed=0):
    """A step takes as long as `fixed` tokens more than it has."""
    history = History(usual_speed=speed)
    for size in range(1, 33):
        history.step_times.record(1, size, 1e-4 * (fixed + size) / speed)
    running = rollouts - backlog
    status = SimpleNamespace(running=running, waiting=backlog, steps=0, kv_tokens=token_budget)
    facts = SimpleNamespace(info=replace(INFO, max_running=32), status=status)
    with patch("asyncio.Future"):
        made = Replica(None, facts, 60, history)
    made.speed, made.rollouts, made.tokens, made.peak = speed, rollouts, tokens, 32
    return made


def group(prompt=(5,), n=4, max_new_tokens=9):
    request = GroupRequest(prompt=list(prompt), seed=0, n=n, max_new_tokens=max_new_tokens)
    made = Group(Job([request], None), 0, replace(INFO, max_model_len=10**6))
    made.depart(drafts=False)
    return made


def test_groups_go_out_by_speed_until_batches_or_kv_are_full():
    def deal(count, *replicas):
        for _ in range(count):
            if chosen := balance.choose(group(), replicas, balance.Workload()):
                chosen.rollouts, chosen.tokens = chosen.rollouts + 4, chosen.tokens + 40
        return [each.rollouts // 4 for each in replicas]

    assert deal(10, replica(1.5), replica()) == [6, 4]
    assert deal(10, replica(1.5, token_budget=80), replica()) == [2, 8]
    assert deal(100, replica(1.5), replica()) == [16, 16]


@pytest.mark.parametrize(
    ("giver", "taker", "groups"),
    [
        (replica(1, 4), replica(1.5), 1),  # The last straggler.
        (replica(1.5, 4), replica(1), 0),
        (replica(1, 4), replica(1.02), 0),  # Noise.
        (replica(1, 32), replica(1), 4),
        (replica(1, 8), replica(1.5, 12), 0),  # Steps cost by the token.
        (replica(1, 8, fixed=100), replica(1.5, 12, fixed=100), 2),  # They hardly do.
        (replica(1, 32), replica(1.5, 28), 0),  # Not running idle yet.
        (replica(1.5, 64, backlog=8), replica(1), 2),  # Only those that are waiting.
        (replica(1, 64, backlog=32), replica(1.5, 8, backlog=4), 0),  # Its KV is full.
    ],
)
def test_a_move_must_repay_itself(giver, taker, groups):
    sent = [group(max_new_tokens=100) for _ in range(giver.rollouts // 4)]
    assert len(list(balance.to_move(giver, taker, sent, balance.Workload()))) == groups


@pytest.mark.parametrize(
    ("giver", "taker"), [((1, 4), (1.5,)), ((1, 32), (1,)), ((1, 64, 32), (1, 8))]
)
def test_a_long_prompt_moves_only_if_much_is_left_or_the_taker_has_it(giver, taker):
    giver, taker, prompt = replica(*giver), replica(*taker), range(5000)

    def moves(max_new_tokens):
        sent = [group(prompt, max_new_tokens=max_new_tokens)]
        return bool(list(balance.to_move(giver, taker, sent, balance.Workload())))

    assert moves(50_000) and not moves(20)
    taker.prefixes.add(group(prompt).prefix)
    assert moves(20)


@pytest.mark.parametrize(
    ("rollouts", "prompt", "max_new_tokens", "stays"),
    [
        (15, 10, 1000, True),  # Not crowded.
        (64, 640, 1000, False),
        (64, 640, 4, True),  # Without room, but soon done.
        (64, 64_000, 1000, True),
    ],
)
def test_a_group_goes_to_its_prefix_unless_the_wait_costs_more(
    rollouts, prompt, max_new_tokens, stays
):
    idle, home = replica(), replica(rollouts=rollouts, tokens=9000, token_budget=10**5)
    home.prefixes.add(group(range(prompt)).prefix)
    sibling = group(range(prompt), 1, max_new_tokens)
    assert balance.choose(sibling, [idle, home], balance.Workload()) is (home if stays else idle)


@pytest.mark.parametrize(
    ("rollouts", "speed", "new_tokens", "leaves"),
    [
        (20, 1, 0, False),
        (20, 1, 20_000, False),
        (20, 1, 25_000, True),
        (20, 1.5, 0, True),
        (32, 1, 0, True),
    ],
)
def test_episodes_even_out_the_load_only_within_a_share_of_new_tokens(
    rollouts, speed, new_tokens, leaves
):
    idle, home, workload = replica(speed), replica(1, rollouts, tokens=9000), balance.Workload()
    home.prefixes.add(group(range(640)).prefix, ended=True)
    workload.note_start(group([7] * new_tokens), home, [idle, home])
    turn = group(range(650), 1, 1000)
    assert balance.choose(turn, [idle, home], workload) is (idle if leaves else home)
    workload.note_start(turn, home, [idle, home])
    assert list(balance.to_move(home, idle, [turn], workload)) == [turn] * leaves


@pytest.mark.parametrize(("polls", "leaves"), [(100, False), (2000, True)])
def test_episodes_leave_a_replica_only_once_it_has_been_slow_for_long(polls, leaves):
    idle, home, workload = replica(), replica(1, 20, tokens=9000), balance.Workload()
    for speed in [1] * 600 + [0.7] * polls:
        home.note_speed(speed)
    home.prefixes.add(group(range(640)).prefix, ended=True)
    turn = group(range(650), 1, 1000)
    assert balance.choose(turn, [idle, home], workload) is (idle if leaves else home)


def test_accepted_drafts_do_not_make_a_replica_seem_faster():
    """Both take 1 ms a sequence, but only one's guesses are right."""
    replicas = [replica(), replica()]
    for each, accepted in zip(replicas, (0, 3), strict=True):
        each.history = History()
        before = SimpleNamespace(running=1, steps=0, computed_tokens=0, accepted_tokens=0)
        for size in 4, 8, 16, 32:
            each.status = SimpleNamespace(
                running=size, steps=50, accepted_tokens=50 * size * accepted,
                computed_tokens=50 * size * (1 + accepted),
            )  # fmt: skip
            each.note_steps(before, 0.05 * size)
    times = [each.history.step_times for each in replicas]
    assert relative_speeds(times) == pytest.approx([1, 1])
    assert times[1].step_seconds(16) == pytest.approx(0.016, rel=0.05)


def test_moved_samples_still_draft_from_each_other():
    moved = group([1, 2, 3], n=3, max_new_tokens=40)
    for sample in range(3):
        empty = INFO.empty_completion(moved.request, 0, sample)
        moved.record(replace(empty, token_ids=np.array([sample, 4], np.int32)))
    simulation = Simulation(200, drafts=3)
    simulation.submit(*moved.depart(drafts=True))
    for _ in range(4):
        simulation.step()
    spans = simulation.in_flight[0].plan.drafts.history.spans
    assert len(spans) == 3 and (spans == spans[0]).all()


def test_replicas_that_are_killed_one_after_another_are_not_blamed_on_their_work():
    async def main():
        replicas = [simulated_replica() for _ in range(4)]
        dispatcher = Dispatcher(replicas, INFO)
        dispatcher.submit(
            (caller := Caller([GroupRequest(prompt=[5], seed=0, max_new_tokens=3)])).job
        )
        for each in replicas[:3]:
            each.engine.inbound.popleft()()
            each.lose("killed")
            dispatcher.reclaim(each)
        for _ in range(10):
            replicas[3].engine.advance(random.Random(1))
        return caller.done

    assert [each.finish_reason for each in asyncio.run(main())] == ["length"]
