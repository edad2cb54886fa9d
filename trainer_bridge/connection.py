"""How both clients reach a server, and wait until it is ready."""

import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from sampler_protos import channels
from sampler_protos.channels import TOKEN_VARIABLE, Endpoint
from sampler_protos.errors import SamplerError, invalid
from sampler_protos.v1.sampler_pb2_grpc import SamplerStub
from trainer_bridge import arguments

if TYPE_CHECKING:
    from trainer_bridge.sync import SyncReport, WeightSender

CONTROL_SECONDS = 60.0
"""The default deadline of `status` and `abort`."""
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Connection:
    endpoint: Endpoint
    timeout: float
    wait_for_model: bool


def connection(
    address: str = "127.0.0.1:50051",
    *,
    token: str | None = None,
    tls: bool = False,
    tls_ca: str | os.PathLike[str] | None = None,
    connect_timeout: float = 60.0,
    wait_for_model: bool = True,
) -> Connection:
    """`token` defaults to $MOE_SAMPLER_TOKEN. `tls` trusts the public authorities, and `tls_ca`
    those in a PEM file. `connect_timeout` is how long the server may stay out of reach; one that
    reports that it is loading is waited for, unless `wait_for_model` is false.
    """
    try:
        roots = None if tls_ca is None else Path(tls_ca).read_bytes()
    except OSError as error:
        raise invalid(f"cannot read tls_ca: {error}") from None
    if roots is not None and b"-----BEGIN" not in roots:
        raise invalid(f"tls_ca {tls_ca} is not a PEM file")
    if "://" in arguments.text("address", address) and address.startswith(("http", "grpc")):
        raise invalid(f"the address must be HOST:PORT, not {address}")
    if token is None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    tls = tls or roots is not None
    endpoint = Endpoint(address=address, token=token, tls=tls, root_certificates=roots)
    return Connection(endpoint, connect_timeout, wait_for_model)


class Readiness:
    """Decides, from one status call after another, whether to go on waiting for a server."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._last_heard = time.monotonic()

    @property
    def timeout(self) -> float:
        return max(1.0, self._last_heard + self._connection.timeout - time.monotonic())

    def is_ready(self, state: str) -> bool:
        self._last_heard = time.monotonic()
        return state != "loading" or not self._connection.wait_for_model

    def tolerate(self, error: SamplerError) -> None:
        """Raises unless waiting may cure `error`."""
        if error.code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise error
        waited = time.monotonic() - self._last_heard
        # gRPC reports a refused certificate with the same code as a closed port.
        if waited >= self._connection.timeout or "ssl" in error.message.lower():
            endpoint = self._connection.endpoint
            raise SamplerError(
                grpc.StatusCode.UNAVAILABLE,
                f"no sampler answers at {endpoint.address} {'with' if endpoint.tls else 'without'} "
                f"TLS after {waited:.0f} s: {error.message}",
            )


class BlockingChannel:
    """A channel and the weight sender on it. Both clients send weights through one of these."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._channel = channels.open_channel(endpoint)
        self._stub = SamplerStub(self._channel)
        self._sender: WeightSender | None = None
        self._lock = threading.Lock()
        self._closed = False

    def check(self) -> None:
        channels.refuse_if_forked()
        if self._closed:
            raise SamplerError(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed")

    def stub(self) -> SamplerStub:
        self.check()
        return self._stub

    def sender(self) -> "WeightSender":
        self.check()
        # Imported on first use, so that a process that only generates does not load torch.
        from trainer_bridge.sync import WeightSender

        with self._lock:
            self._sender = self._sender or WeightSender(self._channel)
            return self._sender

    @property
    def last_sync(self) -> "SyncReport | None":
        return self._sender.last_sync if self._sender else None

    def close(self) -> None:
        # The connection of a forked child is its parent's.
        if self._closed or channels.is_forked():
            return
        self._closed = True
        if self._sender:
            self._sender.close()
        self._channel.close()
