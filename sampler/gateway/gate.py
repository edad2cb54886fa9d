"""Pauses and aborts the gateway's own requests. The server's gRPC clients are not affected."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Literal

from sampler.errors import OverloadedError
from sampler.frontend.limits import MAX_OPEN_CALLS
from trainer_bridge.streams import AsyncStream

PauseMode = Literal["abort", "wait", "keep"]
# The server does not see a paused request, so its limits do not count one.
_MAX_PAUSED_TOKENS = 2**26


class Ticket:
    """One request, from its arrival to its last token."""

    def __init__(self, name: str, adapters: Collection[str | None]) -> None:
        self.name, self.adapters = name, adapters
        self.aborted = False
        self.suspended = False
        """Whether a pause has aborted its latest call, whose rollouts are then to be resumed."""
        self.may_start, self.idle = asyncio.Event(), asyncio.Event()
        self.idle.set()
        self._stream: AsyncStream[Any] | None = None

    async def wait_for_turn(self) -> None:
        while not self.may_start.is_set():  # A pause may begin again before this task wakes.
            await self.may_start.wait()

    @asynccontextmanager
    async def running(self, stream: AsyncStream[Any]) -> AsyncIterator[None]:
        """Closes the stream at the end."""
        self._stream, self.suspended = stream, False
        self.idle.clear()
        try:
            if self.aborted:  # The server then answers with empty rollouts.
                await stream.abort()
            yield
        finally:
            self._stream = None
            self.idle.set()
            await stream.aclose()

    async def interrupt(self) -> None:
        if self._stream:
            await self._stream.abort()


class Gate:
    def __init__(self) -> None:
        self.paused = False
        self._closed = False
        self._tickets: set[Ticket] = set()
        self._paused_tokens = 0

    @property
    def open_requests(self) -> list[Ticket]:
        return [ticket for ticket in self._tickets if not ticket.aborted]

    @contextmanager
    def admit(
        self, name: str, prompt_tokens: int, adapters: Collection[str | None]
    ) -> Iterator[Ticket]:
        held = prompt_tokens if self.paused else 0
        if len(self._tickets) >= MAX_OPEN_CALLS or self._paused_tokens + held > _MAX_PAUSED_TOKENS:
            raise OverloadedError(f"{len(self._tickets)} requests are open; try again later")
        self._tickets.add(ticket := Ticket(name, adapters))
        self._paused_tokens += held
        if self._closed or not self.paused:
            ticket.may_start.set()
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)
            self._paused_tokens -= held

    async def pause(self, mode: PauseMode) -> None:
        """New requests wait. Running ones return what they have, finish first, or wait too."""
        self.paused, tickets = True, self.open_requests
        for ticket in tickets:
            ticket.may_start.clear()
            ticket.suspended |= mode == "keep"
        if mode == "abort":
            await self.abort()
        elif mode == "keep":
            await asyncio.gather(*(ticket.interrupt() for ticket in tickets))
        else:
            await asyncio.gather(*(ticket.idle.wait() for ticket in tickets))

    def resume(self) -> None:
        self.paused = False
        for ticket in self._tickets:
            ticket.may_start.set()

    async def finish_adapter(self, adapter: str) -> None:
        """Waits for its open requests, unless a pause holds them.

        The server would not wait for one that is between two calls, as it is just after a pause.
        """
        tickets = {ticket for ticket in self._tickets if adapter in ticket.adapters}
        while any(ticket.may_start.is_set() for ticket in tickets & self._tickets):
            await asyncio.sleep(0.01)

    async def abort(self, name: str | None = None) -> None:
        """Ends the requests of that name, or all. They return what they have."""
        tickets = [ticket for ticket in self.open_requests if name in (None, ticket.name)]
        for ticket in tickets:
            ticket.aborted = True
            ticket.may_start.set()
        await asyncio.gather(*(ticket.interrupt() for ticket in tickets))

    def close(self) -> None:
        """For shutting down. Requests that wait for a pause to end return what they have."""
        self._closed = True
        for ticket in self._tickets:
            ticket.aborted |= not ticket.may_start.is_set()
            ticket.may_start.set()
