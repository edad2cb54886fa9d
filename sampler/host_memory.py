"""How much of the host's memory is really free. Ranks or replicas may share a host."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
"""For cgroup v2 and v1: the limit, the use, and the part of the use that is page cache."""


def available_host_bytes() -> int:
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def free_host_bytes() -> int:
    """A margin is left, since running out of host memory kills a process."""
    return int(0.8 * available_host_bytes())


def _room_in_cgroups() -> Iterator[int]:
    """Under each limit that applies to this process, as in a container or a Slurm job."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit_file, use_file, reclaimable = _FILES[controller]
        own = Path(name.lstrip("/"))
        for folder in (CGROUPS / controller / path for path in (own, *own.parents)):
            # A container sees only its own folder, and a limit of "max" is none.
            with suppress(OSError, ValueError):
                limit, use = (int((folder / file).read_text()) for file in (limit_file, use_file))
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(limit - use + sum(int(stats.get(key, 0)) for key in reclaimable), 0)


def hosts_have_room(needs: Sequence[tuple[str, int, int]]) -> bool:
    """For each process: its host's name, the bytes that it needs, and those that it sees free."""
    totals: Counter[str] = Counter()
    for host, size, _ in needs:
        totals[host] += size
    return all(totals[host] <= free for host, _, free in needs)
