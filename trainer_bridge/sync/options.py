"""What a caller can ask of a sync, and what it is told afterwards."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, TypedDict, get_args

from sampler_protos.errors import invalid
from sampler_protos.transfer.framing import DEFAULT_LEASE_SECONDS, MAX_VERSION
from trainer_bridge import arguments

Mode = Literal["wait", "in_flight", "abort"]
TransportName = Literal["auto", "ipc", "nccl", "grpc"]
Staging = Literal["auto", "host", "kv_pool", "gpu", "in_place"]

DEFAULT_TIMEOUT_SECONDS = 1800.0


class AdapterOptions(TypedDict, total=False):
    """The keyword arguments of `sync_adapter`."""

    mode: Mode
    version: int | None
    lease: float
    timeout: float | None
    check_config: bool


class SyncOptions(AdapterOptions, total=False):
    """The keyword arguments of `sync_weights`; docs/weight-sync.md explains them."""

    transport: TransportName
    staging: Staging
    delta: bool
    bucket_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class SyncReport:
    version: int
    transport: str
    staging: str
    delta: bool
    """Whether the sampler held the base, so that only changes had to be sent."""
    weight_bytes: int
    """The size of the tensors, in the sampler's dtypes."""
    sent_bytes: int
    seconds: float
    paused_seconds: float
    """How long the sampler ran no step."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`SyncOptions` with their defaults, checked."""

    mode: Mode = "wait"
    transport: TransportName = "auto"
    staging: Staging = "auto"
    delta: bool = False
    version: int | None = None
    bucket_bytes: int | None = None
    lease: float = DEFAULT_LEASE_SECONDS
    timeout: float | None = None
    check_config: bool = True

    def __post_init__(self) -> None:
        for name, choices in ("mode", Mode), ("transport", TransportName), ("staging", Staging):
            if not isinstance(value := getattr(self, name), str) or value not in get_args(choices):
                raise invalid(f"{name} must be one of {get_args(choices)}, not {value!r}")
        for name, least in ("version", 0), ("bucket_bytes", 32):
            value = getattr(self, name)
            fits = isinstance(value, Integral) and least <= int(value) <= MAX_VERSION
            if value is not None and not fits:
                raise invalid(f"{name} must be an integer from {least} to 2**62, not {value!r}")
        for name, value in ("lease", self.lease), ("timeout", self.seconds):
            if not (isinstance(value, Real) and 0 < float(value) < 1e9):
                raise invalid(f"{name} must be a positive number of seconds, not {value!r}")
        for name in "delta", "check_config":
            arguments.flag(name, getattr(self, name))
        if self.delta and self.transport not in ("auto", "grpc"):
            raise invalid(f"delta mode travels over 'grpc', not {self.transport!r}")

    @property
    def seconds(self) -> float:
        return DEFAULT_TIMEOUT_SECONDS if self.timeout is None else self.timeout
