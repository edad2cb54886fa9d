"""What the clients' `stream` methods return: a generator whose call can be aborted."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, TypeVar

from trainer_bridge.connection import CONTROL_SECONDS

T = TypeVar("T")


class Stream(Generator[T, None, None]):
    def __init__(
        self, items: Generator[T, None, None], abort: Callable[[float | None], None]
    ) -> None:
        self._items, self._abort = items, abort

    def abort(self, *, timeout: float | None = CONTROL_SECONDS) -> None:
        """Ends this call alone, from any thread. The stream then yields what each rollout has."""
        self._abort(timeout)

    def send(self, value: None, /) -> T:
        return self._items.send(value)

    def throw(self, *error: Any) -> T:
        return self._items.throw(*error)

    def close(self) -> None:
        self._items.close()


class AsyncStream(AsyncGenerator[T, None]):
    def __init__(
        self, items: AsyncGenerator[T, None], abort: Callable[[float | None], Awaitable[None]]
    ) -> None:
        self._items, self._abort = items, abort

    async def abort(self, *, timeout: float | None = CONTROL_SECONDS) -> None:
        """Ends this call alone, from any task. The stream then yields what each rollout has."""
        await self._abort(timeout)

    async def asend(self, value: None, /) -> T:
        return await self._items.asend(value)

    async def athrow(self, *error: Any) -> T:
        return await self._items.athrow(*error)

    async def aclose(self) -> None:
        await self._items.aclose()
