"""Where the other ranks come from: rank 0 starts them, or torchrun has. Imports no torch."""

import ipaddress
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from sampler.errors import StartupError
from sampler.process import start_child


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
            self.remove_rendezvous()

    def remove_rendezvous(self) -> None:
        shutil.rmtree(Path(self.rendezvous.removeprefix("file://")).parent, ignore_errors=True)

    def reap_children(self) -> None:
        self.kill_children()
        for child in self.children.values():
            child.communicate()


def listed_gpus(device: str, count: int, expected: str) -> list[str]:
    """The GPUs that `--device` names, if it names any. It must then name `count`."""
    cards = device.removeprefix("cuda:").split(",") if device.startswith("cuda:") else []
    if cards and len(cards) != count:
        raise StartupError(f"--device {device} must list {expected}")
    return cards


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


def choose_interface(rank: RankInfo) -> None:
    """Gloo advertises what the host's name resolves to, which on Debian is a loopback address."""
    master = os.environ.get("MASTER_ADDR", "")
    one_host = (
        rank.local_size == rank.size or master in ("localhost", "::1") or master[:4] == "127."
    )
    if one_host or "GLOO_SOCKET_IFNAME" in os.environ or not _is_local(socket.gethostname()):
        return
    if not _is_local(master):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((master, int(os.environ["MASTER_PORT"])))  # This sends nothing.
            own = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == own for each in addresses):
                os.environ["GLOO_SOCKET_IFNAME"] = name
                return
    raise StartupError(
        f"this host's name, {socket.gethostname()}, resolves to no address that other hosts can "
        "reach; set GLOO_SOCKET_IFNAME to the network interface that they can"
    )


def _is_local(host: str) -> bool:
    """Whether the name is of no use to another host."""
    try:
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except OSError:
        return True


def start_children(size: int, module: str) -> RankInfo:
    """Returns rank 0's place. Each other rank runs `module`."""
    if size == 1:
        return RankInfo()
    # A file and the loopback interface: nothing listens beyond this host.
    rendezvous = f"file://{tempfile.mkdtemp(prefix='moe-sampler-')}/ranks"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    lead = RankInfo(size=size, local_size=size, rendezvous=rendezvous)
    for rank in range(1, size):
        own = replace(lead, rank=rank, local_rank=rank, children={})
        command = [sys.executable, "-m", module, str(rank)]
        lead.children[rank] = start_child(command, own, stdout=sys.__stderr__)
    return lead
