import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.placement import (
    GRANITE_TRACE,
    gem,
    proportional_profile,
    small_case,
    token_balanced,
)
from sampler.placement import files
from sampler.placement.baselines import linear
from sampler.placement.cost import cost, device_times
from sampler.placement.records import PlacementError, Plan, Trace
from sampler.placement.search import search
from tests.placement.cases import PLAN, PROFILE, TRACE, cases, seeded


def plain_cost(trace, profile, ids):
    """The documented cost, in loops. Infinite for a plan that overfills a device."""
    total = 0.0
    for step, (layer, row) in itertools.product(trace.counts.tolist(), enumerate(ids.tolist())):
        times = []
        for index, device in enumerate(profile.devices):
            mine = [n for n, owner in zip(step[layer], row, strict=True) if owner == index]
            if len(mine) > device.max_experts:
                return math.inf
            load = sum(math.ceil(n / profile.tile) * profile.tile for n in mine)
            points = list(zip(profile.load, device.microseconds, strict=True))
            spans = [(a, b) for a, b in itertools.pairwise(points) if load <= b[0]]
            (x0, y0), (x1, y1) = spans[0] if spans else (points[0], points[-1])
            times.append(y0 + (y1 - y0) * (load - x0) / (x1 - x0))
        total += max(times)
    return total


def one_layer(*steps):
    return Trace(counts=np.array(steps)[:, None])


def devices(*slowness, room, tile=1):
    return proportional_profile(np.array(slowness, float), room, tile)


def test_times_follow_tiles_and_the_curve():
    times = device_times(
        files.read_trace(TRACE), files.read_profile(PROFILE), files.read_plan(PLAN)
    )
    # Loads [[32, 32], [48, 0]] and [[48, 16], [32, 48]].
    assert times.tolist() == [[[20, 30], [30, 2]], [[30, 15.5], [20, 48]]]


@seeded(40)
@given(cases)
def test_cost_matches_plain_loops(case):
    trace, profile, plan = case
    assert cost(*case) == pytest.approx(plain_cost(trace, profile, plan.device_of_expert))


def test_linear_is_consecutive_and_as_even_as_capacity_allows():
    trace, profile = one_layer([1] * 7), devices(1, 1, 1, room=4)
    assert linear(trace, profile).device_of_expert.tolist() == [[0, 0, 0, 1, 1, 2, 2]]
    small = replace(profile.devices[0], max_experts=1)
    profile = replace(profile, devices=(small, *profile.devices[1:]))
    assert linear(trace, profile).device_of_expert.tolist() == [[0, 1, 1, 1, 2, 2, 2]]


def test_token_balance_ignores_speed_and_gem_does_not():
    trace, profile = one_layer([9, 7, 4, 2]), devices(1, 4, room=4)
    assert token_balanced(trace, profile).device_of_expert.tolist() == [[0, 1, 1, 0]]
    assert gem(trace, profile).device_of_expert.tolist() == [[0, 0, 1, 1]]
    assert search(trace, profile).device_of_expert.tolist() == [[0, 0, 1, 0]]


@pytest.mark.parametrize("method", [gem, search])
def test_experts_that_burst_together_are_separated(method):
    (ids,) = method(one_layer([9, 9, 1, 1], [1, 1, 9, 9]), devices(1, 1, room=2)).device_of_expert
    assert ids[0] != ids[1] and ids[2] != ids[3]


def test_the_search_matches_brute_force():
    for trace, profile, least in map(small_case, range(40)):
        assert cost(trace, profile, search(trace, profile)) == pytest.approx(least)


@pytest.mark.parametrize(("tile", "least_saving"), [(1, 0.20), (16, 0.13)])
def test_savings_on_held_out_granite_routing(tile, least_saving):
    counts = files.read_trace(GRANITE_TRACE).counts
    fit, rest = Trace(counts=counts[:64]), Trace(counts=counts[64:])
    profile = devices(1, 1, 1, 1.28, room=10, tile=tile)
    ours = plain_cost(rest, profile, search(fit, profile).device_of_expert)
    assert (
        1 - ours / plain_cost(rest, profile, np.tile(np.arange(32) // 8, (24, 1))) >= least_saving
    )


@seeded(40)
@given(cases, st.sampled_from([0, 5, 40]), st.sampled_from([1, 3]))
def test_no_single_swap_or_move_improves_the_result(case, fee, starts):
    trace, profile, start = case

    def charged(ids):
        return plain_cost(trace, profile, ids) + fee * (ids != start.device_of_expert).sum()

    found = search(trace, profile, start=start, starts=starts, move_microseconds=fee)
    ids = found.device_of_expert
    floor = charged(ids) * (1 - 1e-8)
    assert floor <= charged(start.device_of_expert)
    for layer, expert in np.ndindex(ids.shape):
        for device in range(len(profile.devices)):
            moved = ids.copy()
            moved[layer, expert] = device
            assert charged(moved) >= floor
        for other in range(expert):
            swapped = ids.copy()
            swapped[layer, [expert, other]] = ids[layer, [other, expert]]
            assert charged(swapped) >= floor


@seeded(25)
@given(cases)
def test_a_sample_of_the_steps_never_makes_the_start_worse(case):
    trace, profile, start = case
    best = search(trace, profile, start=start, starts=4)
    again = search(trace, profile, start=best, starts=4, max_steps=1)
    assert cost(trace, profile, again) <= cost(trace, profile, best)


@pytest.mark.parametrize("max_steps", [2, 10])
@pytest.mark.parametrize(("fee", "moved"), [(99, 1), (101, 0)])
def test_an_expert_moves_only_if_the_gain_repays_it(fee, moved, max_steps):
    # One move saves 10 microseconds in each of 10 steps.
    trace, start = one_layer(*[[10] * 4] * 10), Plan(device_of_expert=np.array([[1, 1, 0, 1]]))
    profile = devices(1, 1, room=4)
    plan = search(trace, profile, start=start, move_microseconds=fee, max_steps=max_steps)
    assert (plan.device_of_expert != start.device_of_expert).sum() == moved


def test_a_seed_fixes_the_plan():
    trace = Trace(counts=files.read_trace(GRANITE_TRACE).counts[:16, :2])
    profile = devices(1, 1, 1, 1.28, room=10)
    first, same, other = (search(trace, profile, seed=s).device_of_expert for s in (1, 1, 2))
    assert np.array_equal(first, same) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("name", "value"),
    [("seed", -1), ("starts", 0), ("max_steps", 0), ("move_microseconds", np.nan)],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(PlacementError, match=name):
        search(one_layer([1, 2]), devices(1, room=2), **{name: value})
