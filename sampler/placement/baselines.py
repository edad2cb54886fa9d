"""Placements that ignore the devices' speeds."""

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


def token_balanced(trace: Trace, profile: Profile) -> Plan:
    """Equal shares; the busiest expert left goes to the device with the fewest tokens."""
    check_together(trace, profile)
    totals = trace.counts.sum(axis=0)
    shares = even_shares(totals.shape[1], profile.capacity)
    ids = np.empty_like(totals)
    for layer, tokens in enumerate(totals):
        room, given = shares.copy(), np.zeros(len(shares))
        for expert in np.argsort(-tokens, kind="stable"):
            device = ids[layer, expert] = np.where(room > 0, given, np.inf).argmin()
            given[device] += tokens[expert]
            room[device] -= 1
    return plan_for(trace, profile, ids)
