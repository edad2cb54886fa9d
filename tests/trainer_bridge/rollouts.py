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
