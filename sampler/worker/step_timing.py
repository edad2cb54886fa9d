"""A made-up step, for timing what its rows cost."""

import numpy as np

from sampler.cache.manager import PageTables
from sampler.scheduling.plan import StepPlan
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
