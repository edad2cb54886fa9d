"""Where a step's time goes, kernel by kernel, on random weights.

    python -m benchmarks.step_profile MODEL_FOLDER [--layers N] [--expert-dtype fp8]

It profiles the first prefill step and decode step 128 of each reference workload. Kernels
overlap, so each is charged the time from the end of the one before it to its own end.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.shapes import shortened
from sampler.api import GroupRequest, Job
from sampler.engine.core import Engine
from sampler.options import EngineOptions
from sampler.scheduling.plan import StepPlan
from sampler_kernels.formats import EXPERT_FORMATS

NAMES = {
    ("_add_norm", "_linear"): "qkv GEMM",
    ("_fold_parts", "_linear"): "output GEMM",
    ("_top_k", "_grouped_gemm"): "experts, gate and up",
    ("_grouped_gemm", "_grouped_gemm"): "experts, down",
}
"""Kernels that serve several purposes, by the kernel before them."""


@contextmanager
def random_engine(model: Path, layers: int | None, expert_dtype: str) -> Iterator[Engine]:
    with shortened(model, layers) as folder:
        options = EngineOptions(
            model=folder,
            device="cuda",
            expert_dtype=expert_dtype,
            random_weights=True,
            kv_tokens=140_000,
        )
        with closing(Engine(options)) as engine:
            yield engine


def sample_plans(engine: Engine, name: str) -> tuple[StepPlan, StepPlan, float]:
    """A workload's first step, its step 128, and the host's microseconds for that one."""
    [scheduler], plans = engine.owners.schedulers, []
    requests = [
        GroupRequest(prompt=group.prompt, seed=i, n=group.samples, max_new_tokens=group.new_tokens)
        for i, group in enumerate(workloads.groups(name, engine.spec.vocab_size, 0))
    ]
    job = Job(requests, lambda *_: None)
    scheduler.add(job)
    for _ in range(128):
        start = time.perf_counter()
        step = scheduler.schedule()
        assert step
        plans.append(step.plan)
        launched = engine.runner.launch(plans[-1])
        waited = time.perf_counter()
        result = launched.result()
        waited = time.perf_counter() - waited
        scheduler.record(step, result, 0)
        host = time.perf_counter() - start - waited
    scheduler.cancel(job)
    return plans[0], plans[-1], 1e6 * host


def kernel_microseconds(run: Callable[[], object]) -> dict[str, float]:
    run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    events = [event for event in profile.events() or () if event.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.end)
    spent: Counter[str] = Counter()
    before, ended = "", events[0].time_range.start
    for event in events:
        name = event.name if event.name.startswith("_") else "torch and copies"
        spent[NAMES.get((before, name), "head" if name == "_linear" else name.strip("_"))] += (
            event.time_range.end - ended
        )
        before, ended = name, event.time_range.end
    return {"total": round(spent.total()), **{name: round(t) for name, t in spent.most_common()}}


def profile_workloads(engine: Engine) -> None:
    for name in workloads.REFERENCE:
        prefill, decode, host = sample_plans(engine, name)
        for kind, plan in (("decode", decode), ("prefill", prefill)):
            spent = kernel_microseconds(lambda: engine.runner.launch(plan).result())  # noqa: B023
            line = {"workload": name, "step": kind, "rows": len(plan.tokens), "microseconds": spent}
            print(
                json.dumps(line | ({"host": round(host)} if kind == "decode" else {})), flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--expert-dtype", choices=list(EXPERT_FORMATS), default="auto")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    with random_engine(args.model, args.layers, args.expert_dtype) as engine:
        engine.call(lambda: profile_workloads(engine))


if __name__ == "__main__":
    main()
