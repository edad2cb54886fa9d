"""How tests in many pytest workers share one GPU."""

import fcntl
import gc
import subprocess
from contextlib import contextmanager, nullcontext
from functools import cache

import torch


@cache
def _lock_file():
    """Any file will do that every worker can open."""
    return open(__file__)


@contextmanager
def sharing_the_gpu():
    """Around every GPU test, with its set-up and teardown."""
    fcntl.flock(_lock_file(), fcntl.LOCK_SH)
    try:
        yield
    finally:
        free_cached_memory()
        fcntl.flock(_lock_file(), fcntl.LOCK_UN)


@contextmanager
def alone_on_the_gpu():
    """Waits until no other test runs, and holds them off. Mark such a test `gpu_alone`."""
    fcntl.flock(_lock_file(), fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(_lock_file(), fcntl.LOCK_SH)


def free_cached_memory():
    gc.collect()
    torch.cuda.empty_cache()


def _gpu_mib_by_process():
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return {int(pid): int(used) for pid, used in rows if used.isdigit()}


def _gpu_mib(pid):
    """What the process holds; where the driver hides processes, what the whole card does."""
    if (used := _gpu_mib_by_process().get(pid)) is not None:
        return used
    free, total = torch.cuda.mem_get_info()
    return (total - free) // 2**20


def assert_nothing_leaks(processes, work, warm_up, count):
    """`work(count)` adds under 16 to each process's GPU MiB, host MiB and open files."""

    def held_after(count):
        work(count)
        return [(_gpu_mib(p.pid), p.memory_info().rss / 2**20, p.num_fds()) for p in processes]

    work(warm_up)  # While other tests may still run.
    listed = _gpu_mib_by_process().keys() >= {process.pid for process in processes}
    with nullcontext() if listed else alone_on_the_gpu():
        for before, after in zip(held_after(1), held_after(count), strict=True):
            growth = [late - early for early, late in zip(before, after, strict=True)]
            assert max(growth) < 16, growth
