"""Checks each request's sender and size, and watches for its client to disconnect."""

import asyncio
import hmac
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sampler.gateway.errors import Refusal
from sampler.gateway.responses import error_response
from sampler.serving.access import Access, is_loopback

_DISCONNECTED = 499
_LOOPBACK_NAME = re.compile(r"localhost|127(\.\d+){3}|::1")


class Guard:
    """ASGI middleware. It cancels the handler of a client that disconnects."""

    def __init__(
        self, app: ASGIApp, access: Access, max_bytes: int, on_end: Callable[[str, int], None]
    ) -> None:
        """`on_end` gets each request's route and status."""
        self._app, self._access, self._max_bytes, self._on_end = app, access, max_bytes, on_end
        self._checks_host = access.token is None and is_loopback(access)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _DISCONNECTED

        async def record_and_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            headers = Headers(scope=scope)
            self._check_sender(headers)
            if (body := await self._read(headers, receive)) is not None:
                await self._answer(scope, body, receive, record_and_send)
        except Exception as error:
            if status == _DISCONNECTED:  # Otherwise the application has answered, and logged it.
                await error_response(error)(scope, receive, record_and_send)
        finally:
            self._on_end(scope["route"].path if "route" in scope else "", status)

    def _check_sender(self, headers: Headers) -> None:
        # Browsers add these to whatever a page makes them send, and the page cannot remove them.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise Refusal("requests from web pages are refused", status=403)
        if self._checks_host:  # A page could otherwise point its own name at loopback, and read.
            host = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]").lower()
            if not _LOOPBACK_NAME.fullmatch(host) and host != self._access.host.lower():
                message = f"without a token, the Host must be localhost or 127.0.0.1, not {host!r}"
                raise Refusal(message, status=403)
        if token := self._access.token:
            given = headers.get("authorization", "")
            if not hmac.compare_digest(given.encode("latin-1"), f"Bearer {token}".encode()):
                missing = "this server needs its token: send 'Authorization: Bearer TOKEN'"
                raise Refusal("wrong token" if given else missing, status=401)

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        """The body, or None if the client has gone."""
        parts, size = [], 0
        while max(size, int(headers.get("content-length", 0))) <= self._max_bytes:
            if (message := await receive())["type"] == "http.disconnect":
                return None
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            if not message.get("more_body") and size <= self._max_bytes:
                return b"".join(parts)
        raise Refusal(f"the body is over the limit of {self._max_bytes} bytes", status=413)

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        inbox = asyncio.Queue[Message]()
        inbox.put_nowait({"type": "http.request", "body": body})
        handler = asyncio.ensure_future(self._app(scope, inbox.get, send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if handler.done():
                handler.result()
        finally:
            handler.cancel()
            disconnect.cancel()
