"""A server moves experts only where the gain is real and repays the move."""

import numpy as np

from sampler.placement.rebalance import Reading, propose, repays
from sampler.placement.records import Device, Plan, Profile, Trace

LIVE = Plan(device_of_expert=np.array([[0, 0, 0, 1, 1, 1]]))


def reading(slowness, move_microseconds=100, steps=1000):
    """Each of six experts takes 10 microseconds a step on the first device."""
    devices = tuple(
        Device(name="", max_experts=6, microseconds=(0, 10 * factor)) for factor in (1, slowness)
    )
    return Reading(
        trace=Trace(counts=np.ones((8, 1, 6), np.int64)),
        profile=Profile(tile=1, load=(0, 1), devices=devices),
        move_microseconds=move_microseconds,
        steps=steps,
    )


def moved(plan):
    return int((plan.device_of_expert != LIVE.device_of_expert).sum())


def test_a_slow_device_gives_up_an_expert_if_that_repays_the_move():
    # From max(30, 60) to max(40, 40): 20 microseconds a step.
    proposal = propose(LIVE, reading(2, move_microseconds=19_000))
    assert moved(proposal) == 1
    assert repays(LIVE, proposal, reading(2, move_microseconds=19_000))
    assert not repays(LIVE, proposal, reading(2, move_microseconds=21_000))
    assert not repays(LIVE, proposal, reading(2, steps=4))
    assert moved(propose(LIVE, reading(2, move_microseconds=21_000))) == 0


def test_a_slowness_that_has_passed_or_is_within_noise_moves_nothing():
    proposal = propose(LIVE, reading(2))
    assert not repays(LIVE, proposal, reading(1))
    assert not repays(LIVE, proposal, reading(1.36))  # From 40.8 to 40.
    assert not repays(LIVE, LIVE, reading(2))
