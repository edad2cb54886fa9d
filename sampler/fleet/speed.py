"""How fast replicas are, from the steps that they run anyway.

Tokens per second would mostly measure how much work a replica was given, and so would steps per
second. So replicas are compared only on steps of about the same number of tokens.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

_SIZES_PER_DOUBLING = 4
_MEMORY_SECONDS = 20.0
_PRIOR_STEPS = 5.0
"""A replica counts as average until it has been compared on about this many steps."""


class StepTimes:
    """One replica's recent steps and the seconds that they took, by size."""

    def __init__(self) -> None:
        self.steps: dict[int, float] = defaultdict(float)
        self.seconds: dict[int, float] = defaultdict(float)
        self.prefill_seconds = math.inf
        """The least that a token has ever taken, as it does in the largest steps."""

    def record(self, steps: int, tokens: int, seconds: float) -> None:
        kept = math.exp(-seconds / _MEMORY_SECONDS)
        for size in list(self.steps):
            self.steps[size] *= kept
            self.seconds[size] *= kept
            if self.steps[size] < 1e-3:
                del self.steps[size], self.seconds[size]
        size = _size(tokens / steps)
        self.steps[size] += steps
        self.seconds[size] += seconds
        self.prefill_seconds = min(self.prefill_seconds, seconds / tokens)

    def step_seconds(self, tokens: int) -> float:
        """From the steps nearest in size; NaN before the first."""
        weights = {size: math.exp(-abs(size - _size(tokens))) for size in self.steps}
        steps = sum(weight * self.steps[size] for size, weight in weights.items())
        seconds = sum(weight * self.seconds[size] for size, weight in weights.items())
        return seconds / steps if steps else math.nan


def relative_speeds(replicas: Sequence[StepTimes]) -> list[float]:
    """1 is the fleet's geometric mean."""
    sums, weights = [0.0] * len(replicas), [_PRIOR_STEPS] * len(replicas)
    for size in {size for times in replicas for size in times.steps}:
        seen = {index: times for index, times in enumerate(replicas) if size in times.steps}
        rates = {i: math.log(times.steps[size] / times.seconds[size]) for i, times in seen.items()}
        mean = sum(rates.values()) / len(rates)
        steps = sum(times.steps[size] for times in seen.values())
        for index, times in seen.items():
            weight = min(times.steps[size], steps - times.steps[size])
            sums[index] += weight * (rates[index] - mean)
            weights[index] += weight
    return [math.exp(total / weight) for total, weight in zip(sums, weights, strict=True)]


def _size(tokens: float) -> int:
    return round(_SIZES_PER_DOUBLING * math.log2(max(tokens, 1)))
