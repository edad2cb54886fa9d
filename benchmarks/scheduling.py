"""Simulates recorded rollouts: the real scheduler, and a cost model in place of the GPU.

    python -m benchmarks.scheduling FILE... [--kv-tokens N] [--expert-bytes SHARE]

The costs are fitted to the Qwen3-30B-A3B shape on an H100. Host time is measured, and left out.
Pages that are kept for an episode between its turns count as used.
"""

import argparse
import json
import time
from collections import deque
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks import recordings
from benchmarks.recordings import Recording, Turn
from sampler.api import Completion, GroupRequest, Job
from sampler.cache.kinds import FullCache
from sampler.cache.manager import KVCacheManager
from sampler.cache.routes import RouteStore
from sampler.scheduling.plan import Step, StepPlan, StepResult
from sampler.scheduling.scheduler import Scheduler

_PAGE, _ROWS, _LAYERS, _VOCABULARY = 64, 8704, 48, 151_936


def step_seconds(plan: StepPlan, kv_tokens: int, expert_bytes: float) -> float:
    rows = len(plan.tokens)
    experts = expert_bytes * (14 + 3.12 * 128 * (1 - (15 / 16) ** rows))
    experts += float(np.interp(rows, [256, 1024, 8192], [0, 60, 890]))
    prefill_keys = (plan.counts - 1.0) @ (plan.starts + plan.counts / 2)
    attention = 0.00073 * kv_tokens + 0.000033 * float(prefill_keys)
    return 1e-6 * (_LAYERS * (experts + attention + 31 + 0.085 * rows) + 205 + len(plan.draw_rows))


class Replay:
    """The clients. An episode's next turn arrives `delay` steps after its last one ended."""

    def __init__(self, scheduler: Scheduler, recording: Recording, delay: int) -> None:
        self._scheduler, self._recording, self._delay = scheduler, recording, delay
        self._episodes: dict[Job, list[list[Turn]]] = {}
        self.arrivals: deque[tuple[int, Job]] = deque()
        for call in recording.calls:
            self._send(call.prompt, call.episodes, 0)

    def draws(self, step: Step) -> StepResult:
        plan = step.plan
        tokens = []
        for sequence, at in zip(step.drawing, plan.positions[plan.draw_rows].tolist(), strict=True):
            _, reply = self._episodes[sequence.job][sequence.sample_index][0]
            tokens.append(reply[min(at + 1 - len(sequence.prompt), len(reply) - 1)])
        zeros, routes = (
            np.zeros(len(tokens), np.int32),
            np.zeros((len(plan.tokens), 1, 1), np.int16),
        )
        return StepResult(np.array(tokens, np.int32), zeros.view(np.float32), zeros, routes)

    def _send(self, prompt: list[int], episodes: list[list[Turn]], due: int) -> None:
        def answer(job: Job, completions: list[Completion]) -> None:
            for completion in completions:
                (_, reply), *later = episodes[completion.sample_index]
                assert completion.token_ids.tolist() == reply
                if later:
                    steps = self._scheduler.totals.steps
                    self._send(prompt + reply + later[0][0], [later], steps + self._delay)

        request = GroupRequest(
            prompt=prompt,
            seed=0,
            n=len(episodes),
            max_new_tokens=self._recording.max_new_tokens,
            stop_token_ids=frozenset([self._recording.stop_token]),
        )
        self._episodes[job := Job([request], answer)] = episodes
        self.arrivals.append((due, job))


def simulate(
    recording: Recording, kv_tokens: int, expert_bytes: float = 1.0, delay: int = 1
) -> dict[str, object]:
    cache = KVCacheManager([FullCache()], kv_tokens // _PAGE, _PAGE, RouteStore(_PAGE, 1, 1, 1))
    scheduler = Scheduler(
        cache, max_running=512, max_tokens=_ROWS, max_model_len=kv_tokens, prefix_caching=True
    )
    replay, totals = Replay(scheduler, recording, delay), scheduler.totals
    seconds, host_seconds, used, in_flight = 0.0, 0.0, [], None
    while scheduler.jobs or replay.arrivals:
        start = time.process_time()
        while replay.arrivals and (replay.arrivals[0][0] <= totals.steps or not scheduler.jobs):
            scheduler.add(replay.arrivals.popleft()[1])
        step = scheduler.schedule()
        if step and scheduler.waiting and len(step.tokens) + len(scheduler.running) < _ROWS:
            used.append(1 - cache.room * _PAGE / cache.total_tokens)  # It does not wait for rows.
        if in_flight:
            scheduler.record(*in_flight, version=0)
        scheduler.deliver()
        host_seconds += time.process_time() - start
        in_flight = step and (step, replay.draws(step))
        if step:
            seconds += step_seconds(step.plan, cache.used_tokens, expert_bytes)
    return recording.speed(seconds) | {
        "simulated": True,
        "steps": totals.steps,
        "preemptions": totals.preemptions,
        "recomputed_share": round(totals.recomputed_tokens / totals.generated_tokens, 3),
        "computed_tokens": totals.computed_tokens,
        "kv_used_while_waiting_p0_p1_p50": used
        and np.percentile(used, [0, 1, 50]).round(3).tolist(),
        "host_us_per_step": round(1e6 * host_seconds / totals.steps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--kv-tokens", type=int, default=169_344)
    parser.add_argument("--expert-bytes", type=float, default=1.0, help="against bfloat16")
    parser.add_argument("--delay", type=int, default=1, help="steps between an episode's turns")
    args = parser.parse_args()
    for path in args.files:
        recording = recordings.load(path, _VOCABULARY, None, count())
        print(json.dumps(simulate(recording, args.kv_tokens, args.expert_bytes, args.delay)))


if __name__ == "__main__":
    main()
