"""Builds every channel and server, so that both ends agree on their options."""

import ctypes
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from sampler_protos.errors import SamplerError, invalid

MAX_MESSAGE_BYTES = 128 * 2**20
TOKEN_VARIABLE = "MOE_SAMPLER_TOKEN"

_Options = list[tuple[str, int]]

_BOTH_ENDS: _Options = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A rollout can be silent for many minutes, and only pings tell that from a dead peer.
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER: _Options = [
    # Otherwise a second server binds the same port and silently takes half the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 50),
    # Otherwise gRPC cancels calls at random once 1,000 arrive faster than Python accepts them.
    ("grpc.server.max_pending_requests", 2**16),
    ("grpc.server.max_pending_requests_hard_limit", 2**16),
    # Otherwise it cancels those that a busy server has not accepted within 30 seconds.
    ("grpc.server_max_unrequested_time_in_server", 24 * 3600),
]
_CLIENT: _Options = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # Proxy variables would apply even to loopback.
    ("grpc.enable_http_proxy", 0),
    # Notice soon that a server has come up, whatever other channels have learnt about its port.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_grpc_pid: int | None = None


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """Where a server is, and what it takes to be let in."""

    address: str
    token: str | None = field(default=None, repr=False)
    tls: bool = False
    root_certificates: bytes | None = field(default=None, repr=False)
    """PEM; by default the public authorities."""
    keepalive_seconds: float | None = 30.0
    """None for a connection that is watched otherwise, and must survive any pause."""

    def __post_init__(self) -> None:
        if self.token is not None and not is_valid_token(self.token):
            raise invalid("a token must be printable ASCII, without spaces, and not empty")

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()


def is_valid_token(token: str) -> bool:
    return bool(token) and all("!" <= character <= "~" for character in token)


def open_channel(endpoint: Endpoint) -> grpc.Channel:
    """A blocking channel that adds the token to every call."""
    channel: grpc.Channel = _open(grpc, endpoint)
    return grpc.intercept_channel(channel, _AddToken(endpoint)) if endpoint.token else channel


def open_async_channel(endpoint: Endpoint) -> grpc.aio.Channel:
    """An asyncio channel. Each call on it must pass `endpoint.metadata` itself."""
    channel: grpc.aio.Channel = _open(grpc.aio, endpoint)
    return channel


def create_server(
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    keepalive_seconds: float | None = Endpoint.keepalive_seconds,
) -> grpc.aio.Server:
    _reuse_message_memory()
    options = _BOTH_ENDS + _SERVER + _keepalive(keepalive_seconds)
    return grpc.aio.server(interceptors=interceptors, options=options)


def is_forked() -> bool:
    """Whether this process was forked from one that had opened a channel."""
    return _grpc_pid not in (None, os.getpid())


def refuse_if_forked() -> None:
    if is_forked():
        raise SamplerError(
            grpc.StatusCode.FAILED_PRECONDITION,
            "gRPC does not survive a fork: call from the parent, or start workers with 'spawn'",
        )


def _reuse_message_memory() -> None:
    """Otherwise glibc hands each large message's pages back, and faults them in for the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def _open(api: Any, endpoint: Endpoint) -> Any:
    global _grpc_pid
    refuse_if_forked()
    _grpc_pid = os.getpid()
    options = _BOTH_ENDS + _CLIENT + _keepalive(endpoint.keepalive_seconds)
    if not endpoint.tls:
        return api.insecure_channel(endpoint.address, options)
    credentials = grpc.ssl_channel_credentials(endpoint.root_certificates)
    return api.secure_channel(endpoint.address, credentials, options)


def _keepalive(seconds: float | None) -> _Options:
    if seconds is None:
        return [
            (name, 2**31 - 1) for name in ("grpc.keepalive_time_ms", "grpc.http2.ping_timeout_ms")
        ]
    return [("grpc.keepalive_time_ms", round(seconds * 1000)), ("grpc.keepalive_timeout_ms", 60000)]


class _AddToken(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """gRPC's own call credentials work only over TLS."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._metadata = endpoint.metadata

    def _intercept(self, *arguments: Any, **_: Any) -> Any:
        proceed, details, request = arguments
        metadata = (*(details.metadata or ()), *self._metadata)
        return proceed(details._replace(metadata=metadata), request)

    intercept_unary_unary = intercept_unary_stream = _intercept
    intercept_stream_unary = intercept_stream_stream = _intercept
