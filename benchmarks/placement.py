"""Compares expert placements in simulation: times come from the cost model, not from a GPU.

python -m benchmarks.placement [granite] [sweep] [optimum] [speed]
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from sampler.placement.baselines import even_shares, linear, plan_for
from sampler.placement.cost import cost
from sampler.placement.files import read_trace
from sampler.placement.records import Device, Floats, Plan, Profile, Trace, check_together
from sampler.placement.search import search

GRANITE_TRACE = Path(__file__).parent / "data" / "granite-gsm8k-trace.npz"
# How much longer the slowest device takes than the fastest.
VARIABILITY = {"low": 0.05, "moderate": 0.15, "high": 0.28}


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


def gem(trace: Trace, profile: Profile, *, seed: int = 0) -> Plan:
    """GEM (Wawdhane, Kumar and Das, 2026): load is tokens, and pair swaps keep the shares equal."""
    check_together(trace, profile)
    shares = even_shares(trace.counts.shape[2], profile.capacity).tolist()
    # Full devices leave the search nothing but swaps.
    full = tuple(replace(d, max_experts=n) for d, n in zip(profile.devices, shares, strict=True))
    return search(trace, replace(profile, tile=1, devices=full), seed=seed)


METHODS = {"linear": linear, "token-balanced": token_balanced, "GEM": gem, "ours": search}


def proportional_profile(slowness: Floats, max_experts: int, tile: int) -> Profile:
    """Devices that take `slowness` microseconds for each unit of load."""
    devices = tuple(
        Device(name=f"gpu{index}", max_experts=max_experts, microseconds=(0.0, 4096 * factor))
        for index, factor in enumerate(slowness.tolist())
    )
    return Profile(tile=tile, load=(0, 4096), devices=devices)


def synthetic_trace(steps: int, layers: int) -> Trace:
    """128 experts of skewed popularity share 2,048 routes a step; groups of them burst together."""
    rng = np.random.default_rng(0)
    bursting = rng.random((steps, 16)) < 0.15
    weight = rng.lognormal(0, 0.5, (layers, 128))
    weight = weight * np.where(bursting[:, rng.integers(16, size=(layers, 128))], 3, 1)
    return Trace(counts=rng.multinomial(2048, weight / weight.sum(axis=2, keepdims=True)))


def compare(label: str, trace: Trace, profile: Profile) -> None:
    """Fits on the first half of the steps, and scores on the second."""
    fit, rest = (Trace(counts=half) for half in np.split(trace.counts, 2))
    costs = [cost(rest, profile, method(fit, profile)) for method in METHODS.values()]
    saved = "".join(f"{1 - each / costs[0]:>16.1%}" for each in costs[1:])
    print(f"{label:<24}{costs[0] / len(rest.counts):>13.0f} us{saved}", flush=True)


def heading(title: str) -> None:
    print(f"\nSIMULATION: {title}\nLinear's time per held-out step, and what the others save of it")
    print(" " * 24 + "".join(f"{name:>16}" for name in METHODS))


def granite() -> None:
    heading("real Granite routing; 4 devices of up to 10 experts, the last 28% slower")
    for tile in (1, 16):
        profile = proportional_profile(np.array([1, 1, 1, 1.28]), 10, tile)
        compare(f"tile {tile}", read_trace(GRANITE_TRACE), profile)


def sweep() -> None:
    heading("synthetic routing, 4 layers of 128 experts; tile 16; 25% spare capacity, rounded up")
    trace = synthetic_trace(steps=256, layers=4)
    for devices in (4, 8, 16, 32, 64):
        for name, spread in VARIABILITY.items():
            slowness = np.linspace(1, 1 + spread, devices)
            profile = proportional_profile(slowness, -(-160 // devices), 16)
            compare(f"{devices:>2} devices, {name}", trace, profile)


def small_case(seed: int) -> tuple[Trace, Profile, float]:
    """A random layer of up to 12 experts on up to 4 devices, and its least cost by brute force."""
    rng = np.random.default_rng(seed)
    devices = int(rng.integers(2, 5))
    experts = int(rng.integers(4, {2: 13, 3: 10, 4: 9}[devices]))
    steps, tile = int(rng.integers(1, 12)), int(rng.choice([1, 4, 16]))
    counts = rng.poisson(rng.lognormal(2, 0.8, experts) * rng.lognormal(0, 0.5, (steps, experts)))
    slowness, room = rng.uniform(1, 1.5, devices), -(-experts // devices) + int(rng.integers(3))

    plans = np.indices((devices,) * experts).reshape(experts, -1).T
    holds = plans[:, None] == np.arange(devices)[:, None]
    loads = holds[(holds.sum(axis=2) <= room).all(axis=1)] @ (np.ceil(counts.T / tile) * tile)
    least = float((loads * slowness[:, None]).max(axis=1).sum(axis=1).min())
    return Trace(counts=counts[:, None]), proportional_profile(slowness, room, tile), least


def optimum() -> None:
    gaps = np.array(
        [
            cost(trace, profile, search(trace, profile)) / least - 1
            for trace, profile, least in map(small_case, range(500))
        ]
    )
    print(f"\nThe search matches brute force in {(gaps < 1e-8).sum()} of {len(gaps)} small cases")
    print(f"Largest gap: {gaps.max():.2%}")


def speed() -> None:
    print("\nSearch time: synthetic routing, 1,024 steps x 48 layers x 128 experts, 8 devices")
    trace = synthetic_trace(steps=1024, layers=48)
    for tile in (1, 16):
        wall, cpu = time.perf_counter(), time.process_time()
        search(trace, proportional_profile(np.linspace(1, 1.28, 8), 20, tile))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"tile {tile}: {wall:.1f} s wall, {cpu:.1f} s CPU", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (granite, sweep, optimum, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := [name for name in chosen if name not in parts]:
        parser.error(f"no part named {unknown[0]!r}; choose from {', '.join(parts)}")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
