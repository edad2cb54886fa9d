"""Rollouts made without a sampler."""

import numpy as np

from sampler_protos.types import Rollout


def make_rollout(prompt, new, *, seed=0, layers=2, top_k=2, experts=8, **fields):
    """Random ids and routes, for a prompt of `prompt` tokens followed by `new` more."""
    rng = np.random.default_rng(seed)
    ranks = rng.random((prompt + new - 1, layers, experts)).argsort()
    defaults = {
        "prompt_ids": rng.integers(3, 200, prompt).tolist(),
        "token_ids": rng.integers(3, 200, new).tolist(),
        "logprobs": -rng.random(new, np.float32),
        "versions": rng.integers(0, 5, new),
        "routes": ranks[..., :top_k].astype(np.int16),
        "finish_reason": "length",
    }
    return Rollout(**defaults | fields)


def route_shape(model):
    """`make_rollout`'s arguments for routes that fit this model."""
    routers = [m for m in model.modules() if type(m).__name__.endswith(("Router", "Gate"))]
    if not routers:
        return {"routes": None}
    return {"layers": len(routers), "top_k": routers[0].top_k, "experts": routers[0].num_experts}
