"""Stand-ins for CUDA IPC and libnccl, so that real server processes take weights by both on CPUs.

Everything above `ipc`'s three functions and NCCL's C interface is the product's own code. Bytes
travel through files in $FAKE_GPU_FOLDER. This NCCL is the worst that a real one may be: it never
notices that a peer has gone. Like a real one, it refuses two ranks on one GPU of one host.

`python -m tests.fake_gpus MODULE ARGUMENTS` runs a module and its children with them.
$FAKE_GPUS names their GPUs, as in "a,b;c,d" for two replicas of two ranks.
"""

import ctypes
import os
import runpy
import secrets
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from sampler_protos.transfer import ipc, nccl

COMMAND = sys.executable, "-m", "tests.fake_gpus", "sampler.cli"
_INVALID_USAGE, _IN_PROGRESS = 5, 7


def _path(name):
    return Path(os.environ["FAKE_GPU_FOLDER"], name.rstrip(b"\0").decode())


def _publish(path, data):
    """Others see all of the file or none."""
    (draft := path.with_name(f".{path.name}")).write_bytes(data)
    draft.rename(path)


def gpu_uuid(device):
    replica = os.environ["FAKE_GPUS"].split(";")[int(os.environ.get("FAKE_REPLICA", 0))]
    return replica.split(",")[dist.get_rank() if dist.is_initialized() else 0]


@contextmanager
def export_bucket(size, device):
    handle = f"ipc-{gpu_uuid(device)}-{secrets.token_hex(8)}".encode().ljust(64, b"\0")
    try:
        yield torch.from_file(str(_path(handle)), True, size, dtype=torch.uint8), handle
    finally:
        _path(handle).unlink()


@contextmanager
def import_bucket(handle, device):
    path = _path(handle)
    assert path.name.startswith(f"ipc-{gpu_uuid(device)}-"), "the bucket is on another GPU"
    yield torch.from_file(str(path), True, path.stat().st_size, dtype=torch.uint8)


class Library:
    """A communicator is a folder. Its files say that `rank-R` has joined, is `in-N-R` the Nth
    broadcast, and has `got-N-R` its bytes.
    """

    def __init__(self):
        self.communicators = {}

    def ncclGetVersion(self, code):
        code._obj.value = 22809
        return 0

    def ncclGetErrorString(self, code):
        return b"invalid usage"

    def ncclGetUniqueId(self, opaque):
        name = f"nccl-{secrets.token_hex(8)}".encode()
        _path(name).mkdir()
        ctypes.memmove(opaque, name, len(name))
        return 0

    def ncclCommInitRankConfig(self, handle, size, opaque, rank, config):
        folder = _path(bytes(opaque))
        assert 0 <= rank < size and not (folder / f"rank-{rank}").exists()
        _publish(folder / f"rank-{rank}", f"{gpu_uuid(None)} {nccl.host_id()}".encode())
        handle._obj.value = len(self.communicators) + 1
        own = SimpleNamespace(folder=folder, size=size, rank=rank, count=0, pending=None)
        self.communicators[handle._obj.value] = own
        return _IN_PROGRESS

    def ncclCommGetAsyncError(self, handle, state):
        own = self.communicators[handle.value]
        places = [path.read_text() for path in own.folder.glob("rank-*")]
        waiting = _IN_PROGRESS if len(places) < own.size else 0
        state._obj.value = _INVALID_USAGE if len(set(places)) < len(places) else waiting
        return 0

    def ncclBroadcast(self, source, target, size, dtype, root, handle, stream):
        own = self.communicators[handle.value]
        own.count, own.pending = own.count + 1, target
        (own.folder / f"in-{own.count}-{own.rank}").touch()
        if own.rank == root:
            _publish(own.folder / f"data-{own.count}", ctypes.string_at(source, size.value))
        return 0

    def ncclCommAbort(self, handle):
        self.communicators[handle.value].pending = None

    def stream_is_idle(self):
        """As in a ring, a broadcast ends only if every rank takes part."""
        for own in self.communicators.values():
            if own.pending and (data := own.folder / f"data-{own.count}").exists():
                ctypes.memmove(own.pending, data.read_bytes(), data.stat().st_size)
                (own.folder / f"got-{own.count}-{own.rank}").touch()
                if all((own.folder / f"got-{own.count}-{r}").exists() for r in range(own.size)):
                    own.pending = None
        return not any(own.pending for own in self.communicators.values())


def install(assign=setattr):
    library = Library()
    stream = SimpleNamespace(synchronize=lambda: None, query=library.stream_is_idle, cuda_stream=0)
    cuda = SimpleNamespace(device=nullcontext, current_stream=lambda: stream)
    assign(nccl, "torch", SimpleNamespace(cuda=cuda, zeros=torch.zeros, uint8=torch.uint8))
    assign(nccl, "_nccl", lambda: library)
    assign(torch.cuda, "mem_get_info", lambda device: (2**40, 2**40))
    for function in gpu_uuid, export_bucket, import_bucket:
        assign(ipc, function.__name__, function)


def _install_in_children():
    class Child(subprocess.Popen):
        def __init__(self, command, **options):
            if command[1] == "-m":
                command = [*COMMAND[:3], *command[2:]]
            super().__init__(command, **options)

    subprocess.Popen = Child


if __name__ == "__main__":
    del sys.argv[0]
    if sys.argv[0] == "sampler.serving.replica":
        os.environ["FAKE_REPLICA"] = sys.argv[1]
    install()
    _install_in_children()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
