from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from sampler.placement.records import Device, Plan, Profile, Trace

FIXTURES = Path(__file__).parent / "fixtures"
TRACE = FIXTURES / "trace-v1.npz"
PROFILE = FIXTURES / "profile-v1.json"
WHOLE_STEP = FIXTURES / "profile-v1-rest.json"
PLAN = FIXTURES / "plan-v1.json"


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def random_case(seed):
    """A trace, a profile of bumpy curves and uneven (even zero) capacities, and a valid plan."""
    rng = np.random.default_rng(seed)
    steps, layers, experts, devices = rng.integers(1, [7, 3, 9, 5])
    counts = rng.integers(0, 40, (steps, layers, experts)) * rng.integers(0, 2, (layers, experts))
    counts[0, 0, 0] += 1
    slots = rng.integers(devices, size=experts + rng.integers(4))
    profile = Profile(
        tile=int(rng.choice([1, 3, 16])),
        load=(0, 16, 48, 128),
        devices=tuple(
            Device(
                name=f"gpü {index}",
                max_experts=(slots == index).sum(),
                microseconds=tuple(rng.uniform(1, 30, 4) + np.array([0, 10, 30, 80])),
            )
            for index in range(devices)
        ),
    )
    ids = np.array([rng.permutation(slots)[:experts] for _ in range(layers)])
    return Trace(counts=counts), profile, Plan(device_of_expert=ids, num_devices=devices)


cases = st.integers(0, 2**32).map(random_case)
