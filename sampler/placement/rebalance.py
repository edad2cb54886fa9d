"""Decides when a server should change its placement."""

from dataclasses import dataclass

from sampler.placement.cost import cost
from sampler.placement.records import Plan, Profile, Trace
from sampler.placement.search import search

LEAST_GAIN = 0.03
"""The share of MoE time that a move must save. A smaller gain could be timing noise."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What a server measured at one check."""

    trace: Trace
    profile: Profile
    move_microseconds: float
    """The time to move one expert to another rank."""
    steps: int
    """Steps since the last move or start-up. A move must pay for itself in that many steps."""


def propose(live: Plan, reading: Reading) -> Plan:
    fee = reading.move_microseconds * len(reading.trace.counts) / reading.steps
    return search(reading.trace, reading.profile, start=live, starts=1, move_microseconds=fee)


def repays(live: Plan, proposal: Plan, reading: Reading) -> bool:
    """Whether to move. Pass a newer reading than `propose` saw, so a brief burst cannot decide."""
    before, after = (cost(reading.trace, reading.profile, plan) for plan in (live, proposal))
    saved = (before - after) / len(reading.trace.counts) * reading.steps
    moved = int((proposal.device_of_expert != live.device_of_expert).sum())
    return after < (1 - LEAST_GAIN) * before and saved > moved * reading.move_microseconds
