"""The parts of an update that wait for the step loop, which alone may talk to the other ranks."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

Post = Callable[[Callable[[], Any]], Callable[[], Any]]
"""Queues a function for the step loop, and returns one that waits for its result."""

_MAX_BYTES = 128 * 2**20
"""Bounds both the memory that is held and the pause between two steps."""
_MIN_BYTES = _MAX_BYTES // 512
"""What even the smallest part counts as, since each costs a few collectives."""


class Backlog:
    """The caller goes on receiving during a step, and all that has come is run before the next.

    After a part has failed the rest are skipped, and `add` and `finish` raise its error.
    """

    def __init__(self, post: Post) -> None:
        self._post = post
        self._waits: deque[tuple[Callable[[], Any], int]] = deque()
        self._error: Exception | None = None

    def add(self, action: Callable[[], object], size: int = 0) -> None:
        self._waits.append((self._post(partial(self._run, action)), max(size, _MIN_BYTES)))
        self._wait(_MAX_BYTES)
        self._raise_error()

    def finish(self) -> None:
        self._wait(0)
        self._raise_error()

    def reset(self) -> None:
        """Waits for all parts, and forgets any error."""
        self._wait(0)
        self._error = None

    def _wait(self, bytes_left: int) -> None:
        while sum(size for _, size in self._waits) > bytes_left:
            wait, _ = self._waits.popleft()
            wait()

    def _raise_error(self) -> None:
        if self._error:
            raise self._error

    def _run(self, action: Callable[[], object]) -> None:
        try:
            if not self._error:
                action()
        except Exception as error:
            self._error = error
