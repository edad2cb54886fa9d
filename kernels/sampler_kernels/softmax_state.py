"""Attention over some keys: the largest score, the sum of weights, and the weighted values."""

import triton.language as tl

from sampler_kernels.launch import jit

NOTHING = tl.constexpr(-1e30)
"""The maximum of no scores. It is finite so that folding an empty state changes nothing."""


@jit
def fold(
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    next_peak: tl.tensor,
    next_mass: tl.tensor,
    next_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Joins two states."""
    joint = tl.maximum(peak, next_peak)
    left, right = tl.exp2(peak - joint), tl.exp2(next_peak - joint)
    mass = tl.fma(mass, left, next_mass * right)
    return joint, mass, tl.fma(total, left[:, None], next_total * right[:, None])
