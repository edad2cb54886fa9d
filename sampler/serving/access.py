"""Where a server listens, and whom it lets in."""

import errno
import hmac
import ipaddress
import logging
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from sampler.errors import StartupError
from sampler.serving.handlers import refusal
from sampler_protos.channels import TOKEN_VARIABLE, is_valid_token

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Access:
    host: str = "127.0.0.1"
    port: int = 50051
    token: str | None = field(default=None, repr=False)
    tls: tuple[bytes, bytes] | None = field(default=None, repr=False)
    """A private key and its certificate chain, as PEM."""
    allow_unauthenticated: bool = False


def read_token(file: Path | None) -> str | None:
    """The token in `file`, or else the one in the environment, if any."""
    try:
        token = file.read_text("utf-8-sig") if file else os.environ.get(TOKEN_VARIABLE)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read the token file: {error}") from None
    if token is not None and not is_valid_token(token := token.strip()):
        raise StartupError(
            f"the token in {file or '$' + TOKEN_VARIABLE} must be printable ASCII, "
            "without spaces, and not empty"
        )
    return token


def is_loopback(access: Access) -> bool:
    return all(ipaddress.ip_address(address[0]).is_loopback for _, address in _resolve(access))


def check_exposure(access: Access) -> None:
    """Refuses to let other machines in without a token, unless that was asked for."""
    if is_loopback(access):
        return
    if access.token is None and not access.allow_unauthenticated:
        raise StartupError(
            f"{access.host} is not a loopback address, and whoever reaches the port can replace "
            f"the model. Give --token-file or ${TOKEN_VARIABLE}, or pass --allow-unauthenticated"
        )
    if access.token and not access.tls:
        _log.warning("Without --tls-cert, the token crosses the network in the clear")


def listen(server: grpc.aio.Server, access: Access) -> str:
    """Binds the port, and returns HOST:PORT."""
    check_exposure(access)
    # gRPC does not say why a bind failed, and is content with any one of a name's addresses.
    check_port(access)
    address = join_address(access.host, access.port)
    try:
        if access.tls:
            port = server.add_secure_port(address, grpc.ssl_server_credentials([access.tls]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"cannot listen at {address}: {error}") from None
    return join_address(access.host, port)


def bind(access: Access) -> list[socket.socket]:
    """A listening socket for each of the host's addresses, all with the same port."""
    addresses, sockets = _resolve(access), list[socket.socket]()
    for family, (host, port, *scope) in addresses:
        port = sockets[0].getsockname()[1] if sockets else port
        try:
            sockets.append(socket.create_server((host, port, *scope), family=family))
        except OSError as error:
            # "localhost" names ::1 even where IPv6 is off.
            if len(addresses) == 1 or error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                for each in sockets:
                    each.close()
                address, cause = join_address(access.host, port), os.strerror(error.errno or 0)
                raise StartupError(f"cannot listen at {address}: {cause}") from None
    return sockets


def check_port(access: Access) -> None:
    for each in bind(access):
        each.close()


def join_address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


class RequireToken(grpc.aio.ServerInterceptor):
    """Turns away every call without the bearer token, before its request is read."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        if hmac.compare_digest(given.encode(errors="replace"), self._expected):
            return await continuation(handler_call_details)
        missing = f"this server needs a token: pass token= or set ${TOKEN_VARIABLE}"
        method, code = handler_call_details.method, grpc.StatusCode.UNAUTHENTICATED
        return refusal(method, code, "wrong token" if given else missing)


def _resolve(access: Access) -> list[tuple[socket.AddressFamily, Any]]:
    if not 0 <= access.port < 2**16:
        raise StartupError(f"the port must be from 0 to 65535, not {access.port}")
    try:
        found = socket.getaddrinfo(access.host.strip("[]"), access.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot resolve the host {access.host!r}: {error}") from None
    return list(dict.fromkeys((family, address) for family, _, _, _, address in found))


def read_tls(cert: Path | None, key: Path | None) -> tuple[bytes, bytes] | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise StartupError("--tls-cert and --tls-key go together")
    try:
        pair = key.read_bytes(), cert.read_bytes()
        # gRPC would report a bad pair only as a failed bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise StartupError(
            f"{cert} and {key} are not a PEM certificate and its unencrypted key: {error}"
        ) from None
    return pair
