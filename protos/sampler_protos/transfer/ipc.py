"""GPU memory shared between two processes.

This asks the driver, not torch: torch's handles come with a reference count in shared memory that
a killed process never releases, and its allocator's memory is not always exportable.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_size_t, c_uint64
from functools import cache
from types import SimpleNamespace

import grpc
import torch
from torch import Tensor

from sampler_protos.errors import SamplerError, invalid

_LAZY_ENABLE_PEER_ACCESS = 1
# The driver packs smaller allocations into one block, and a handle would expose all of it.
_BLOCK_BYTES = 2 * 2**20


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


def gpu_uuid(device: torch.device) -> str:
    """Names a card whatever a process's device order; empty for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


@contextmanager
def export_bucket(size: int, device: torch.device) -> Iterator[tuple[Tensor, bytes]]:
    """New uint8 memory and its handle. Neither may be used after the block."""
    pointer, handle = c_uint64(), _Handle()
    call_driver(device, "cuMemAlloc_v2", byref(pointer), c_size_t(size + -size % _BLOCK_BYTES))
    try:
        call_driver(device, "cuIpcGetMemHandle", byref(handle), pointer)
        yield _wrap(pointer, size, device), bytes(handle)
    finally:
        call_driver(device, "cuMemFree_v2", pointer)


@contextmanager
def import_bucket(handle: bytes, device: torch.device) -> Iterator[Tensor]:
    """Another process's memory. It may not be used after the block."""
    if len(handle) != ctypes.sizeof(_Handle):
        raise invalid(f"a CUDA IPC handle has 64 bytes, not {len(handle)}")
    pointer, size, opaque = c_uint64(), c_size_t(), _Handle.from_buffer_copy(handle)
    call_driver(device, "cuIpcOpenMemHandle_v2", byref(pointer), opaque, _LAZY_ENABLE_PEER_ACCESS)
    try:
        call_driver(device, "cuMemGetAddressRange_v2", byref(c_uint64()), byref(size), pointer)
        yield _wrap(pointer, size.value, device)
    finally:
        call_driver(device, "cuIpcCloseMemHandle", pointer)


def _wrap(pointer: c_uint64, size: int, device: torch.device) -> Tensor:
    array = {"shape": (size,), "typestr": "|u1", "data": (pointer.value, False), "version": 2}
    tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)
    if tensor.data_ptr() != pointer.value:  # Torch has made a copy.
        raise SamplerError(grpc.StatusCode.ABORTED, "the CUDA IPC bucket is on another GPU")
    return tensor


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise SamplerError(grpc.StatusCode.ABORTED, f"no CUDA driver: {error}") from None


def call_driver(device: torch.device, function: str, *arguments: object) -> None:
    """Unlike a failure in CUDA's runtime, one here leaves nothing for torch to trip over."""
    with torch.cuda.device(device):
        # Ends this stream's use of the memory, and makes the device's context this thread's.
        torch.cuda.current_stream().synchronize()
        code = getattr(_driver(), function)(*arguments)
    if code:
        name = c_char_p()
        _driver().cuGetErrorName(code, byref(name))
        cause = name.value.decode() if name.value else code
        raise SamplerError(grpc.StatusCode.ABORTED, f"{function} failed: {cause}")
