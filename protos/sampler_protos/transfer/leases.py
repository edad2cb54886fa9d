"""How long a server waits for a silent trainer. Needs no torch, like a fleet's front end."""

import grpc

from sampler_protos.errors import SamplerError, invalid
from sampler_protos.v1 import weights_pb2 as pb

DEFAULT_LEASE_SECONDS = 60.0
MAX_LEASE_SECONDS = 3600


def read_lease(first: pb.UpdateRequest) -> float:
    """The seconds that an update's first request asks for."""
    if not first.HasField("begin"):
        raise invalid("an update must start with Begin")
    if not first.begin.HasField("lease_seconds"):
        return DEFAULT_LEASE_SECONDS
    if not 0 < (lease := first.begin.lease_seconds) <= MAX_LEASE_SECONDS:
        raise invalid(f"the lease must be over 0 and at most {MAX_LEASE_SECONDS} s")
    return lease


def lease_expired(lease: float) -> SamplerError:
    return SamplerError(
        grpc.StatusCode.DEADLINE_EXCEEDED,
        f"the update's lease expired: the trainer sent nothing for {lease:g} s",
    )
