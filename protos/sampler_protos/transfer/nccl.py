"""An NCCL communicator of a trainer and samplers, in which every wait can be given up.

This calls the NCCL that torch has loaded. A torch process group would need a store, and its
watchdog answers a dead peer by ending the process, so a dead trainer could kill the sampler.
"""

import ctypes
import os
import time
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache

import grpc
import torch
from torch import Tensor

from sampler_protos.clock import Stopwatch
from sampler_protos.errors import SamplerError

TRAINER = 0

_IN_PROGRESS = 7
_UINT8 = 1


class _UniqueId(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """ncclConfig_t as of NCCL 2.14. Later releases read `size` bytes and default the rest."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


def host_id() -> str:
    return os.environ.get("NCCL_HOSTID", "")


def version() -> str:
    """As "2.28.9"; empty if there is no NCCL."""
    code = c_int()
    try:
        _check(_nccl().ncclGetVersion(byref(code)))
    except SamplerError:
        return ""
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def require_version(samplers: str) -> None:
    """NCCL joins only ranks of one version, and calls any other an "invalid usage"."""
    if samplers and (own := version()) not in ("", samplers):
        raise _failure(
            f"the trainer has version {own} and the sampler {samplers}; "
            "install the same build of torch for both"
        )


def new_id(device: torch.device) -> bytes:
    """Names a communicator, whose ranks will meet at this process."""
    opaque = _UniqueId()
    with torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()  # Binds the context to this thread.
        _check(_nccl().ncclGetUniqueId(byref(opaque)))
    return bytes(opaque)


class Communicator:
    """Starts to connect, without waiting."""

    def __init__(self, rank: int, size: int, device: torch.device, unique_id: bytes) -> None:
        self.device, self.unique_id = device, unique_id
        self._handle = c_void_p()
        opaque = _UniqueId.from_buffer_copy(unique_id)
        config = _Config(_Config.blocking.offset + 4, 0xCAFEBEEF, 21400, 0)
        with torch.cuda.device(device):
            torch.cuda.current_stream().synchronize()  # Binds the context to this thread.
            handle = byref(self._handle)
            _check(_nccl().ncclCommInitRankConfig(handle, size, opaque, rank, byref(config)))

    def connect(self, timeout: float, check_peer: Callable[[], None]) -> None:
        """NCCL opens its connections only for the first broadcast."""
        self.broadcast(torch.zeros(16, dtype=torch.uint8, device=self.device), timeout, check_peer)

    def broadcast(self, data: Tensor, timeout: float, check_peer: Callable[[], None]) -> None:
        """Copies the trainer's uint8 `data` to the other ranks', and returns when that is done.

        `check_peer` raises if a peer is gone. After any failure, call `close` before using the GPU.
        """
        waiting = Stopwatch()

        def wait(done: Callable[[], bool] = lambda: True) -> None:
            while not (self._is_idle() and done()):
                check_peer()
                if waiting.elapsed() > timeout:
                    raise _failure(f"a peer did not answer within {timeout:g} s")
                time.sleep(1e-4)

        with torch.cuda.device(self.device):
            stream, pointer = torch.cuda.current_stream(), c_void_p(data.data_ptr())
            wait()
            arguments = pointer, pointer, c_size_t(len(data)), _UINT8, TRAINER, self._handle
            _check(_nccl().ncclBroadcast(*arguments, c_void_p(stream.cuda_stream)))
            wait(stream.query)

    def close(self) -> None:
        """Also ends a kernel that is waiting for a peer."""
        handle, self._handle, self.unique_id = self._handle, c_void_p(), b""
        if handle:
            with torch.cuda.device(self.device):
                _nccl().ncclCommAbort(handle)

    def _is_idle(self) -> bool:
        """Whether NCCL has connected, and has put all that it was asked for on its stream."""
        state = c_int()
        _check(_nccl().ncclCommGetAsyncError(self._handle, byref(state)))
        _check(state.value)
        return state.value != _IN_PROGRESS


@cache
def _nccl() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnccl.so.2")
    except OSError as error:
        raise _failure(str(error)) from None
    library.ncclGetErrorString.restype = c_char_p
    return library


def _check(code: int) -> None:
    if code not in (0, _IN_PROGRESS):
        raise _failure(_nccl().ncclGetErrorString(code).decode())


def _failure(cause: str) -> SamplerError:
    return SamplerError(grpc.StatusCode.ABORTED, f"NCCL failed: {cause}")
