"""Made-up steps, for timing what their rows cost."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sampler.cache.manager import PageTables
from sampler.distributed import RankGroup
from sampler.scheduling.plan import StepPlan
from sampler_kernels.operands import PAGE
from sampler_specs.spec import ModelSpec


def random_decodes(spec: ModelSpec, rows: int, groups: int, seed: int = 0) -> StepPlan:
    """Sequences of one token each, with random experts. All of them write the pool's first slot."""
    zeros, ones = np.zeros(rows, np.int32), np.ones(rows, np.float32)
    per_group = np.zeros((groups, rows), np.int32)
    scores = np.random.default_rng(seed).random((rows, 1, spec.num_experts))
    routes = scores.argsort()[..., : spec.top_k].repeat(len(spec.moe_layers), 1).astype(np.int16)
    return StepPlan(
        kv=PageTables(
            pages=per_group, offsets=zeros, shared_lengths=per_group, slots=per_group, copies=[]
        ),
        starts=zeros,
        counts=zeros + 1,
        tokens=zeros,
        positions=zeros,
        draw_rows=np.arange(rows, dtype=np.int32),
        keys=zeros.astype(np.int64),
        temperatures=ones,
        top_ps=ones,
        top_ks=zeros,
        targets=zeros - 1,
        forced_routes=[(0, routes)],
        top_logprobs=0,
    )


def decodes_without_experts(
    spec: ModelSpec, rows: int, context: int, groups: int, pool_pages: int
) -> StepPlan:
    """They read whatever the pool holds. Their rows have no slots, so they write nothing to it, and
    reach no expert.
    """
    plan, each = random_decodes(spec, rows, groups), -(-context // PAGE)
    kv = replace(
        plan.kv,
        pages=np.arange(groups * rows * each, dtype=np.int32).reshape(groups, -1) % pool_pages,
        offsets=np.arange(rows, dtype=np.int32) * each,
        slots=plan.kv.slots - 1,
    )
    last = plan.starts + context - 1
    return replace(plan, kv=kv, starts=last, positions=last, forced_routes=[])


def time_step(
    launch: Callable[[], Callable[[], object]], group: RankGroup, seconds: float
) -> float:
    """The mean microseconds of a step. `launch` returns a function that waits for it.

    As in serving, rank 0 announces each step, and launches it before it waits for the last one.
    """
    (wait := launch())()
    start, count = time.perf_counter(), 0
    while group.broadcast_object(not count or time.perf_counter() < start + seconds):
        wait_for_last, wait, count = wait, launch(), count + 1
        wait_for_last()
    wait()
    return (time.perf_counter() - start) / count * 1e6
