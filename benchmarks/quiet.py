"""Takes timings while other programs leave the cores alone."""

import time
from collections.abc import Callable
from typing import TypeVar

import psutil

T = TypeVar("T")

_BUSY_CORES = 0.15


class Quiet:
    def __init__(self, patience: float) -> None:
        """After `patience` seconds it takes timings as they come."""
        self._deadline = time.monotonic() + patience
        self.others_cores: list[float] = []
        """What other programs used during each timing that was kept."""

    def run(self, timing: Callable[[], T]) -> T:
        """Repeats it if it was disturbed."""
        while True:
            while self._rejects(_watch(lambda: time.sleep(0.3))[1]):
                pass
            result, cores = _watch(timing)
            if not self._rejects(cores):
                self.others_cores.append(cores)
                return result

    def _rejects(self, cores: float) -> bool:
        return cores > _BUSY_CORES and time.monotonic() < self._deadline


def _watch(action: Callable[[], T]) -> tuple[T, float]:
    start, before = time.monotonic(), _others_seconds()
    result = action()
    return result, max(_others_seconds() - before, 0) / (time.monotonic() - start)


def _others_seconds() -> float:
    """CPU time so far, of all but this process and its descendants."""
    machine, own = psutil.cpu_times(), psutil.Process()
    ours = sum(sum(each.cpu_times()[:4]) for each in [own, *own.children(recursive=True)])
    return float(machine.user + machine.nice + machine.system + machine.steal - ours)
