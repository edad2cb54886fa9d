"""Times named workloads and recordings on a server with random weights, through gRPC."""

import asyncio
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

import numpy as np

from benchmarks import replaying, workloads
from benchmarks.recordings import Call, Recording
from benchmarks.servers import gpu_name
from examples.local_sampler import local_sampler
from trainer_bridge import AsyncSamplerClient, Rollout, SamplerClient, Status

_COUNTERS = "steps", "computed_tokens", "cached_tokens", "preemptions"


@contextmanager
def sampler_timer(
    folder: str, flags: Sequence[str], longest: int, recordings: Sequence[Recording] = ()
) -> Iterator["SamplerTimer"]:
    """Starts a server that can replay `recordings`, and holds episodes of `longest` tokens."""
    started, module = time.perf_counter(), "sampler.cli"
    if recordings:
        replaying.write_table(folder, (call for each in recordings for call in each.calls))
        module = replaying.__name__
    with (
        local_sampler(folder, "--random-weights", *flags, module=module) as address,
        SamplerClient(address) as client,
    ):
        if longest > (limit := client.status().max_model_len):
            raise SystemExit(f"An episode has {longest} tokens, but --max-model-len is {limit}")
        yield SamplerTimer(address, client, time.perf_counter() - started)


class SamplerTimer:
    def __init__(self, address: str, client: SamplerClient, startup_seconds: float) -> None:
        self._address, self.client = address, client
        status = client.status()
        self._vocab_size = status.vocab_size
        self._repeats: Counter[str] = Counter()
        self.setting: dict[str, object] = {
            "engine": "moe-sampler",
            "startup_s": round(startup_seconds),
            "gpu": gpu_name() if status.device == "cuda" else "none",
            "expert_dtype": status.expert_dtype,
            "bit_exact": status.bit_exact,
            "kv_tokens": status.kv_tokens,
        }
        self._generate(workloads.warm_up(status.vocab_size, status.max_model_len))

    def time_run(
        self, run: workloads.Run, repeats: int, adapters: Sequence[str] = ()
    ) -> dict[str, object]:
        """The groups take turns at `adapters`, if there are any."""
        seconds = []
        with self._watched(run.name, repeats) as counts:
            for _ in range(repeats):
                # A workload never repeats a seed, so its prompts find the prefix cache cold.
                groups = workloads.groups(run.name, self._vocab_size, self._repeats[run.name])
                self._repeats[run.name] += 1
                start = time.perf_counter()
                tokens, rollouts = self._generate(groups, run.top_p, adapters)
                seconds.append(time.perf_counter() - start)
        touched = {"experts_touched": round(_experts_touched(rollouts, step=20), 1)}
        return workloads.speed(run, tokens, seconds) | touched | counts

    def time_recording(self, recording: Recording) -> dict[str, object]:
        with self._watched(recording.name) as counts:
            seconds = asyncio.run(_replay(self._address, recording))
        return recording.speed(seconds) | counts

    def _generate(
        self, groups: list[workloads.Group], top_p: float = 1.0, adapters: Sequence[str] = ()
    ) -> tuple[int, list[Rollout]]:
        """The new tokens of all turns, and the episodes."""
        results = self.client.generate(
            [group.prompt for group in groups],
            n=groups[0].samples,
            max_new_tokens=[group.new_tokens for group in groups],
            top_p=top_p,
            seed=0,
            ignore_eos=True,
            routes=True,
            adapter=list(islice(cycle(adapters), len(groups))) or None,
        )
        rollouts = [rollout for group in results for rollout in group]
        for given, _ in workloads.later_turns(groups):
            rollouts = self.client.extend(rollouts, given, ignore_eos=True)
        return sum(int(rollout.generated.sum()) for rollout in rollouts), rollouts

    @contextmanager
    def _watched(self, name: str, repeats: int = 1) -> Iterator[dict[str, object]]:
        """Shows progress. At the end, fills the dict with the server's work for one repeat."""
        before, done = self.client.status(), threading.Event()
        start, cpu_start = time.perf_counter(), time.process_time()

        def show() -> None:
            while not done.wait(workloads.PROGRESS_SECONDS):
                line = _progress(before, self.client.status())
                print(f"{name}, {time.perf_counter() - start:.0f} s: {line}", file=sys.stderr)

        counts: dict[str, object] = {}
        (thread := threading.Thread(target=show, name="progress")).start()
        try:
            yield counts
        finally:
            done.set()
            thread.join()
        cpu_share = (time.process_time() - cpu_start) / (time.perf_counter() - start)
        after = self.client.status()

        def rise(counter: str) -> int:
            return int(getattr(after, counter) - getattr(before, counter))

        counts |= {counter: round(rise(counter) / repeats) for counter in _COUNTERS} | {
            "rows_per_step": round(rise("computed_tokens") / rise("steps"), 1),
            "new_tokens_per_step": round(rise("generated_tokens") / rise("steps"), 1),
            "drafted_share": round(rise("drafted_tokens") / rise("generated_tokens"), 3),
            "accepted_share": round(rise("accepted_tokens") / rise("generated_tokens"), 3),
            "recomputed_share": round(rise("recomputed_tokens") / rise("generated_tokens"), 4),
            "client_cores": round(cpu_share, 2),
        }


async def _replay(address: str, recording: Recording) -> float:
    """All episodes start at once, and each sends its next turn as soon as its last one ends."""
    options: dict[str, Any] = {
        "max_new_tokens": recording.max_new_tokens,
        "stop_token_ids": [recording.stop_token],
        "ignore_eos": True,
    }

    async def begin(call: Call) -> None:
        async for rollout in client.stream(
            [call.prompt], n=len(call.episodes), seed=[call.seed], routes=True, **options
        ):
            tasks.create_task(finish(call, rollout))

    async def finish(call: Call, rollout: Rollout) -> None:
        (_, first), *later = call.episodes[rollout.sample_index]
        _check(rollout, first)
        for given, reply in later:
            [rollout] = await client.extend([rollout], [given], **options)
            _check(rollout, reply)

    async with AsyncSamplerClient(address) as client:
        start = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for call in recording.calls:
                tasks.create_task(begin(call))
        return time.perf_counter() - start


def _check(rollout: Rollout, recorded: list[int]) -> None:
    if (turn := rollout.token_ids[rollout.turn_start :]) != recorded:
        raise RuntimeError(
            f"a rollout differs from its recording: {len(turn)} tokens for "
            f"{len(recorded)}, ended by {rollout.finish_reason} {rollout.error}"
        )


def _progress(before: Status, now: Status) -> str:
    return (
        f"{now.generated_tokens - before.generated_tokens:,} tokens in "
        f"{now.steps - before.steps:,} steps, {now.running} running, {now.waiting} waiting, "
        f"KV {now.kv_tokens_used / now.kv_tokens:.0%} used, "
        f"{now.computed_tokens - before.computed_tokens:,} computed, "
        f"{now.preemptions - before.preemptions} preemptions"
    )


def _experts_touched(rollouts: list[Rollout], step: int) -> float:
    """Distinct experts per layer that all samples used for their `step`-th new token."""
    rows = [r.routes[step - len(r.token_ids)] for r in rollouts if r.routes is not None]
    return float(np.mean([len(np.unique(layer)) for layer in np.stack(rows, axis=1)]))
