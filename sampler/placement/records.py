"""Traces (tokens per expert), profiles (device speeds) and plans (each expert's device).

Each is validated when it is built. `source` names it in errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

# The search keeps a table with a row per possible load; no real step comes near this.
MAX_STEP_TOKENS = 2**22
MAX_PROFILE_SECONDS = 60


class PlacementError(Exception):
    """A trace, profile or plan is malformed, or does not fit the others or the model."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    counts: Ints  # [steps, MoE layers, experts]: the tokens routed in each step
    model: str | None = None
    source: str = "the trace"

    def __post_init__(self) -> None:
        counts = self.counts
        if counts.ndim != 3 or not counts.size:
            problem = f"must be a non-empty [steps, MoE layers, experts], not {list(counts.shape)}"
        elif counts.dtype.kind not in "iu":
            problem = f"must hold integers, not {counts.dtype}"
        elif counts.min() < 0:
            problem = f"is negative at {np.argwhere(counts < 0)[0].tolist()}"
        elif not counts.any():
            problem = "is all zeros: no token was routed"
        elif counts.sum(axis=2, dtype=np.float64).max() > MAX_STEP_TOKENS:
            problem = f"routes more than {MAX_STEP_TOKENS} tokens through one layer in one step"
        else:
            # Narrow integers would wrap when loads are summed.
            object.__setattr__(self, "counts", counts.astype(np.int64, copy=False))
            return
        raise PlacementError(f"{self.source}: counts {problem}")


@dataclass(frozen=True, kw_only=True)
class Device:
    name: str
    max_experts: int  # in each layer
    microseconds: tuple[float, ...]  # one layer's time at each of the profile's loads


@dataclass(frozen=True, kw_only=True)
class Rest:
    """A decode step without its experts: attention, sampling, and the ranks' exchanges."""

    context: int  # the tokens of each sequence
    sequences: Sequence[int]  # on each device
    microseconds: float
    equal_microseconds: float  # if every device had as many of the sequences


@dataclass(frozen=True, kw_only=True, eq=False)
class Profile:
    tile: int  # rows in a GEMM tile; each expert's token count is rounded up to a multiple
    load: tuple[int, ...]  # the sums of those rounded counts at which the devices were timed
    devices: tuple[Device, ...]
    noise: float | None = None  # how far repeated timings of one device differ, as a fraction
    rest: Rest | None = None
    model: str | None = None
    source: str = "the profile"

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise PlacementError(f"{self.source}: {problem}")

    def _problem(self) -> str | None:
        if self.tile < 1:
            return f"tile must be at least 1, not {self.tile}"
        if len(self.load) < 2 or self.load[0] != 0 or (np.diff(self.load) <= 0).any():
            return "load must start at 0 and rise strictly, with at least two points"
        if self.noise is not None and self.noise < 0:
            return f"noise must be 0 or more, not {self.noise}"
        if not self.devices:
            return "devices is empty"
        for index, device in enumerate(self.devices):
            times = np.array(device.microseconds)
            if device.max_experts < 0:
                return f"devices[{index}].max_experts is negative"
            if len(times) != len(self.load):
                return (
                    f"devices[{index}].microseconds has {len(times)} points, "
                    f"but load has {len(self.load)}"
                )
            if not (np.isfinite(times[0]) and times[0] >= 0):
                return f"devices[{index}].microseconds[0] must be 0 or more, not {times[0]}"
            if not (np.isfinite(times).all() and (times[1:] > 0).all()):
                return f"devices[{index}].microseconds must be finite, and positive under load"
        return self._problem_with(self.rest) if self.rest else None

    def _problem_with(self, rest: Rest) -> str | None:
        if len(rest.sequences) != len(self.devices) or min(rest.sequences) < 0:
            return f"rest.sequences must hold a count for each of the {len(self.devices)} devices"
        for name in ("context", "microseconds", "equal_microseconds"):
            if not 0 < getattr(rest, name) < np.inf:
                return f"rest.{name} must be above 0, not {getattr(rest, name)}"
        return None

    @property
    def capacity(self) -> Ints:
        return np.array([device.max_experts for device in self.devices], dtype=np.int64)

    def check(self, *, experts: int, model: str | None = None) -> None:
        """Refuses a profile of another model, or one whose devices cannot hold a layer."""
        _check_model(self.source, self.model, model)
        if (room := self.capacity.sum()) < experts:
            raise PlacementError(
                f"{self.source}: max_experts adds up to {room}, but a layer has {experts} experts"
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    device_of_expert: Ints  # [MoE layers, experts]
    num_devices: int | None = None  # the ids alone cannot tell, since a device may hold nothing
    model: str | None = None
    source: str = "the plan"

    def __post_init__(self) -> None:
        ids = self.device_of_expert
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise PlacementError(
                f"{self.source}: device_of_expert must hold one list of device ids per MoE layer"
            )
        self._check_ids(self.num_devices)

    def _check_ids(self, devices: int | None) -> None:
        ids = self.device_of_expert
        unknown = (ids < 0) | (ids >= (np.inf if devices is None else devices))
        if unknown.any():
            layer, expert = np.argwhere(unknown)[0]
            known = "device ids start at 0" if devices is None else f"there are {devices} devices"
            raise PlacementError(
                f"{self.source}: device_of_expert[{layer}][{expert}] is {ids[layer, expert]}, "
                f"but {known}"
            )

    def check(self, *, layers: int, experts: int, devices: int, model: str | None = None) -> None:
        """Refuses a plan for another model or another number of devices."""
        _check_model(self.source, self.model, model)
        if (found := self.device_of_expert.shape) != (layers, experts):
            raise PlacementError(
                f"{self.source}: made for another model: "
                f"{found[0]} MoE layers of {found[1]} experts, not {layers} of {experts}"
            )
        if self.num_devices not in (None, devices):
            raise PlacementError(
                f"{self.source}: made for {self.num_devices} devices, not {devices}"
            )
        self._check_ids(devices)


def check_together(trace: Trace, profile: Profile, plan: Plan | None = None) -> None:
    """Refuses a profile or plan that does not fit the trace, or a plan that overfills a device."""
    _, layers, experts = trace.counts.shape
    profile.check(experts=experts, model=trace.model)
    if plan is None:
        return
    model = trace.model or profile.model
    plan.check(layers=layers, experts=experts, devices=len(profile.devices), model=model)
    for index, device in enumerate(profile.devices):
        held = (plan.device_of_expert == index).sum(axis=1)
        if held.max() > device.max_experts:
            raise PlacementError(
                f"{plan.source}: layer {held.argmax()} puts {held.max()} experts on {device.name}, "
                f"whose max_experts is {device.max_experts} in {profile.source}"
            )


def _check_model(source: str, found: str | None, wanted: str | None) -> None:
    if found and wanted and found != wanted:
        raise PlacementError(f"{source}: made for another model: {found!r}, not {wanted!r}")
