"""How both clients reach a server, and wait until it is ready."""

import os
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from sampler_protos import channels, codec
from sampler_protos.channels import TOKEN_VARIABLE, Endpoint
from sampler_protos.errors import SamplerError, invalid, sampler_errors
from sampler_protos.types import Status
from sampler_protos.v1 import sampler_pb2 as pb
from sampler_protos.v1.sampler_pb2_grpc import SamplerStub
from trainer_bridge import arguments
from trainer_bridge.owner import Owner

if TYPE_CHECKING:
    from trainer_bridge.sync import SyncReport, WeightSender

CONTROL_SECONDS = 60.0
"""The default deadline of `status` and `abort`."""
_POLL_SECONDS = 0.1


def connection(
    address: str = "127.0.0.1:50051",
    *,
    token: str | None = None,
    tls: bool = False,
    tls_ca: str | os.PathLike[str] | None = None,
    connect_timeout: float = 60.0,
    wait_for_model: bool = True,
    exclusive: bool = False,
) -> "Connection":
    """`token` defaults to $MOE_SAMPLER_TOKEN. `tls` trusts the public authorities, and `tls_ca`
    those in a PEM file. `connect_timeout` is how long the server may stay out of reach; one that
    reports that it is loading is waited for, unless `wait_for_model` is false. With `exclusive`,
    generating and scoring fail unless this client was the last to sync.
    """
    try:
        roots = None if tls_ca is None else Path(tls_ca).read_bytes()
    except (OSError, TypeError) as error:
        raise invalid(f"cannot read tls_ca: {error}") from None
    if roots is not None and b"-----BEGIN" not in roots:
        raise invalid(f"tls_ca {tls_ca} is not a PEM file")
    if "://" in arguments.text("address", address) and address.startswith(("http", "grpc")):
        raise invalid(f"the address must be HOST:PORT, not {address}")
    if token is None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    tls = arguments.flag("tls", tls) or roots is not None
    endpoint = Endpoint(address=address, token=token, tls=tls, root_certificates=roots)
    return Connection(
        endpoint,
        Owner(arguments.flag("exclusive", exclusive)),
        arguments.real("connect_timeout", connect_timeout),
        arguments.flag("wait_for_model", wait_for_model),
    )


class Connection:
    """A blocking channel, and the weight sender on it. Creating one does not wait."""

    def __init__(
        self, endpoint: Endpoint, owner: Owner, timeout: float = 0, wait_for_model: bool = True
    ) -> None:
        self.endpoint, self._timeout, self._wait_for_model = endpoint, timeout, wait_for_model
        self.owner = owner
        self.channel = channels.open_channel(endpoint)
        self._stub = SamplerStub(self.channel)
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

    def status(self, timeout: float | None) -> Status:
        return codec.read_status(self.raw_status(timeout))

    def raw_status(self, timeout: float | None) -> pb.StatusResponse:
        with sampler_errors():
            return self.stub().Status(pb.StatusRequest(), timeout=arguments.timeout(timeout))

    def wait_until_ready(self) -> None:
        """Only time without an answer counts towards the timeout, as loading can take long."""
        last_heard = time.monotonic()
        while True:
            try:
                status = self.status(max(1.0, last_heard + self._timeout - time.monotonic()))
            except SamplerError as error:
                self._raise_unless_curable(error, waited=time.monotonic() - last_heard)
            else:
                if status.state != "loading" or not self._wait_for_model:
                    return
                last_heard = time.monotonic()
            time.sleep(_POLL_SECONDS)

    def _raise_unless_curable(self, error: SamplerError, waited: float) -> None:
        if error.code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise error
        # gRPC reports a refused certificate with the same code as a closed port.
        if waited >= self._timeout or "ssl" in error.message.lower():
            endpoint = self.endpoint
            raise SamplerError(
                grpc.StatusCode.UNAVAILABLE,
                f"no sampler answers at {endpoint.address} {'with' if endpoint.tls else 'without'} "
                f"TLS after {waited:.0f} s: {error.message}",
            )

    def sender(self) -> "WeightSender":
        self.check()
        # Imported on first use, so that a process that only generates does not load torch.
        from trainer_bridge.sync import WeightSender

        with self._lock:
            self._sender = self._sender or WeightSender(self.channel, self.owner)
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
        self.channel.close()
