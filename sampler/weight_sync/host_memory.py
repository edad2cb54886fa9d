"""Whether hosts have room for copies of the weights. Ranks or replicas may share a host."""

from collections import Counter
from collections.abc import Sequence

import psutil


def free_host_bytes() -> int:
    """A margin is left, since running out of host memory kills a process."""
    return int(0.8 * psutil.virtual_memory().available)


def hosts_have_room(needs: Sequence[tuple[str, int, int]]) -> bool:
    """For each process: its host's name, the bytes that it needs, and those that it sees free."""
    totals: Counter[str] = Counter()
    for host, size, _ in needs:
        totals[host] += size
    return all(totals[host] <= free for host, _, free in needs)
