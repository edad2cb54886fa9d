"""The cost model: a layer's step lasts as long as its slowest device."""

import numpy as np

from sampler.placement.records import Floats, Ints, Plan, Profile, Trace, check_together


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


def overrun(trace: Trace, profile: Profile, *plans: Plan) -> str | None:
    """A warning, if any of these plans loads a device beyond what the profile measured."""
    largest = max(device_loads(trace, profile, plan).max() for plan in plans)
    if largest <= profile.load[-1]:
        return None
    return (
        f"Loads reach {largest}, but the profile ends at {profile.load[-1]}: "
        "longer times are extrapolated."
    )
