"""Keeps most of torch's CPU threads out of a transfer.

A chunk is too little work for many. Between chunks the threads would spin, on the cores that gRPC
needs, and each operation would wait for whichever of them had lost its core.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Torch's own OpenMP, whose setting is per thread. `torch.set_num_threads` would also reach threads
# that start meanwhile, for good. PyDLL keeps the GIL, which may be slow to get back.
_openmp = ctypes.PyDLL(torch._C.__file__)


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Affects only the calling thread."""
    if not torch.backends.openmp.is_available():
        yield
        return
    threads = torch.get_num_threads()
    _openmp.omp_set_num_threads(count)
    try:
        yield
    finally:
        _openmp.omp_set_num_threads(threads)
