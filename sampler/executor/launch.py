"""Where the other ranks come from: rank 0 starts them, or torchrun has. Imports no torch."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

from sampler.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class RankInfo:
    """One process's place among the ranks."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    """Among the ranks of its host."""
    local_size: int = 1
    rendezvous: str = ""
    children: dict[int, "subprocess.Popen[bytes]"] = field(default_factory=dict)

    def kill_children(self) -> None:
        for child in self.children.values():
            child.kill()
        if self.children:
            _remove(self.rendezvous)

    def reap_children(self) -> None:
        self.kill_children()
        for child in self.children.values():
            child.communicate()


def torchrun_rank(size: int) -> RankInfo | None:
    if size == 1 or not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return None
    if os.environ["WORLD_SIZE"] != str(size):
        raise StartupError(
            f"--expert-parallel is {size}, but WORLD_SIZE is {os.environ['WORLD_SIZE']}; "
            "make them equal, or unset WORLD_SIZE to have the server start its own ranks"
        )
    return RankInfo(
        rank=int(os.environ["RANK"]),
        size=size,
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        local_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        rendezvous="env://",
    )


def start_children(size: int, module: str) -> RankInfo:
    """Returns rank 0's place. Each other rank runs `module`, which calls `child_rank`."""
    if size == 1:
        return RankInfo()
    # A file and the loopback interface: nothing listens beyond this host.
    rendezvous = f"file://{tempfile.mkdtemp(prefix='moe-sampler-')}/ranks"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    children = {
        rank: subprocess.Popen(
            [sys.executable, "-m", module, str(rank), str(size), rendezvous],
            stdin=subprocess.PIPE,
            stdout=sys.__stderr__,
            process_group=0,  # Ctrl-C is for rank 0, which needs the others while it drains.
        )
        for rank in range(1, size)
    }
    return RankInfo(size=size, local_size=size, rendezvous=rendezvous, children=children)


def child_rank() -> RankInfo:
    """From here on this process ends when rank 0 does, in whatever way."""
    rank, size, rendezvous = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]

    def follow_parent() -> None:
        os.read(0, 1)  # Nothing is ever written to this pipe.
        _remove(rendezvous)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    return RankInfo(rank=rank, size=size, local_rank=rank, local_size=size, rendezvous=rendezvous)


def _remove(rendezvous: str) -> None:
    shutil.rmtree(Path(rendezvous.removeprefix("file://")).parent, ignore_errors=True)
