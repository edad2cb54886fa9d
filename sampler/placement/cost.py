"""The cost model: each MoE layer waits for its slowest device, and the rest of a step is added."""

from typing import NamedTuple

import numpy as np

from sampler.placement.records import Floats, Ints, Plan, Profile, Trace, check_together

_USUAL_NOISE = 0.02
"""Assumed for a profile that does not state its own."""


def tiles(counts: Ints, tile: int) -> Ints:
    """How many GEMM row tiles each token count needs. A partly filled tile costs a whole one."""
    return -(-counts // tile)


def curve(profile: Profile, device: int, load: Ints) -> Floats:
    """The device's microseconds at each load.

    Beyond the profile, extrapolate with the mean slope: the last segment's slope is too noisy,
    and a flat end would make further load on an overloaded device look free.
    """
    times, last = profile.devices[device].microseconds, profile.load[-1]
    slope = max(times[-1] - times[0], 0.0) / last
    within: Floats = np.interp(load, profile.load, times)
    return within + slope * np.maximum(load - last, 0)


def device_loads(trace: Trace, profile: Profile, plan: Plan) -> Ints:
    """[steps, layers, devices]: the sum of each device's counts, each rounded up to the tile."""
    check_together(trace, profile, plan)
    holds = plan.device_of_expert[:, :, None] == np.arange(len(profile.devices))
    by_layer: Ints = tiles(trace.counts, profile.tile).transpose(1, 0, 2) @ holds
    return by_layer.transpose(1, 0, 2) * profile.tile


def device_times(trace: Trace, profile: Profile, plan: Plan) -> Floats:
    """[steps, layers, devices], in microseconds."""
    loads = device_loads(trace, profile, plan)
    return np.stack([curve(profile, d, loads[..., d]) for d in range(loads.shape[2])], axis=2)


def cost(trace: Trace, profile: Profile, plan: Plan) -> float:
    """The slowest device's microseconds, summed over steps and layers."""
    return float(device_times(trace, profile, plan).max(axis=2).sum())


class StepTime(NamedTuple):
    """A trace's mean step, in milliseconds."""

    experts: float
    rest: float
    """0 if the profile does not have it."""

    @property
    def whole(self) -> float:
        return self.experts + self.rest


def step_time(trace: Trace, profile: Profile, plan: Plan, equal: bool = False) -> StepTime:
    """With `equal`, as if the slower devices did not get fewer sequences."""
    rest = 0.0
    if profile.rest:
        rest = profile.rest.equal_microseconds if equal else profile.rest.microseconds
    return StepTime(cost(trace, profile, plan) / len(trace.counts) / 1000, rest / 1000)


def overrun(trace: Trace, profile: Profile, *plans: Plan) -> str | None:
    """A warning, if any of these plans loads a device beyond what the profile measured."""
    largest = max(device_loads(trace, profile, plan).max() for plan in plans)
    if largest <= profile.load[-1]:
        return None
    return (
        f"Loads reach {largest}, but the profile ends at {profile.load[-1]}: "
        "longer times are extrapolated."
    )


def spread(curves: Floats) -> float:
    """How far the slowest of these [curves, loads] is from the fastest, relative to their mean."""
    totals = curves.sum(axis=1)
    return float(np.ptp(totals) / totals.mean())


def within_noise(profile: Profile) -> str | None:
    """A warning, if the profile cannot tell which device is faster."""
    noise = _USUAL_NOISE if profile.noise is None else profile.noise
    difference = spread(np.array([device.microseconds for device in profile.devices]))
    if len(profile.devices) < 2 or difference >= noise:
        return None
    return (
        f"The devices differ by {difference:.1%}, less than the noise of their timings "
        f"({noise:.1%}): a gain from their speeds may not be real."
    )
