"""The default placement, which ignores the devices' speeds."""

from dataclasses import replace

import numpy as np

from sampler.placement.records import Ints, Plan, Profile, Trace, check_together


def even_shares(experts: int, capacity: Ints) -> Ints:
    """Experts per device, as equal as capacity allows."""
    shares = np.zeros_like(capacity)
    for _ in range(experts):
        shares[np.where(shares < capacity, shares, experts).argmin()] += 1
    return shares


def plan_for(trace: Trace, profile: Profile, device_of_expert: Ints) -> Plan:
    return Plan(
        device_of_expert=device_of_expert,
        num_devices=len(profile.devices),
        model=trace.model or profile.model,
    )


def linear(trace: Trace, profile: Profile) -> Plan:
    """Consecutive experts, in equal shares."""
    check_together(trace, profile)
    _, layers, experts = trace.counts.shape
    row = np.repeat(np.arange(len(profile.devices)), even_shares(experts, profile.capacity))
    return replace(plan_for(trace, profile, np.tile(row, (layers, 1))), source="linear placement")
