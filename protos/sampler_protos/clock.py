"""Time for timeouts that blame another process."""

import time

_LONGEST_GAP = 0.5


class Stopwatch:
    """Counts only the time for which this process ran. Read it several times a second.

    When a whole job is paused and resumed, as by `docker pause`, its peers have not been silent.
    """

    def __init__(self) -> None:
        self._elapsed, self._read_at = 0.0, time.monotonic()

    def elapsed(self) -> float:
        now = time.monotonic()
        self._elapsed += min(now - self._read_at, _LONGEST_GAP)
        self._read_at = now
        return self._elapsed
