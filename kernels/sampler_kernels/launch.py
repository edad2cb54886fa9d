"""How every kernel is declared and launched, so that all follow the same rules.

- Integer arguments are not specialized: a new batch size never compiles a new kernel.
- The compiler may not fuse multiplies into adds (FMA), since it would do so for some tiles only.
- Under `overlapped`, a kernel starts while those before it still run. Until it has called
  `await_inputs` it may read only weights and step inputs, and may write nothing.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_compile_only = ContextVar("compile_only", default=False)
_overlap = ContextVar("overlap", default=False)


def jit(function: Callable[..., Any]) -> Any:
    integers = [name for name, kind in function.__annotations__.items() if kind is tl.int32]
    return triton.jit(function, do_not_specialize=integers)


def cdiv(size: int, part: int) -> int:
    """Triton's own `cdiv` and `next_power_of_2` cost the host microseconds a call."""
    return -(-size // part)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def load_driver() -> None:
    """Triton compiles a C module on first use. Doing that now gives any failure one place."""
    if not interpreted():
        triton.runtime.driver.active.get_current_target()


@cache
def _capability() -> int:
    """90 for Hopper, and 0 for anything but an NVIDIA GPU."""
    if interpreted():
        return 0
    target = triton.runtime.driver.active.get_current_target()
    return int(target.arch) if target.backend == "cuda" else 0


def is_hopper() -> bool:
    return _capability() == 90


def is_hopper_or_later() -> bool:
    return _capability() >= 90


def register_cap(dtype: torch.dtype) -> dict[str, int]:
    """A launch option that lets 16 warps share a multiprocessor, to hide each other's waits."""
    return {"maxnreg": 128} if is_hopper_or_later() and dtype.itemsize == 2 else {}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    overlap = _overlap.get()
    if overlap:
        options["launch_pdl"] = True
    options.update(OVERLAP=overlap, enable_fp_fusion=False)
    kernel.run(*args, grid=grid, warmup=_compile_only.get(), **options)


@contextmanager
def overlapped() -> Iterator[None]:
    """Use programmatic dependent launch. No kernel inside may write weights or step inputs."""
    token = _overlap.set(is_hopper_or_later())
    try:
        yield
    finally:
        _overlap.reset(token)


@contextmanager
def compile_only() -> Iterator[None]:
    """Inside, launches run nothing; their kernels are compiled side by side."""
    with (
        ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as threads,
        triton.AsyncCompileMode(threads),
    ):
        token = _compile_only.set(True)
        try:
            yield
        finally:
            _compile_only.reset(token)


@jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait for all earlier kernels, and let the next one start. Every program must call it."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@jit
def start_next(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start before this one has its inputs. That suits small kernels."""
    if OVERLAP:
        gdc_launch_dependents()


@jit
def prefetch(pointers: tl.tensor) -> None:
    """Start moving the 128-byte lines at `pointers` into L2."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
    )
