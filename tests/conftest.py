import atexit
import gc
import os
import subprocess
from contextlib import nullcontext

import pytest
import torch

from tests import processes
from tests.gpu import sharing_the_gpu
from tests.interpreter import speed_up_interpreter

# Without a GPU, Triton's interpreter runs the kernels. It is chosen when they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    speed_up_interpreter()
# Tests and their servers run side by side, and torch's threads spin when they outnumber the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
pytest.register_assert_rewrite("tests.checks", "tests.tiny")
# Even in a worker that is a fork, a test gets a plain process unless it asks for a fork.
subprocess.Popen = processes.Plain

TRAINERS_LIBRARIES = [
    "datasets",
    "matplotlib.figure",
    "openai",
    "peft",
    "sampler.gateway.app",
    "torch._dynamo.backends.common",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "trl.trainer.grpo_trainer",
]

# Workers take tests in order. With the long ones first, none is left working alone at the end.
LONGEST_FIRST = [
    "tests/kernels/test_cross_compile.py",
    "tests/fleet/",
    "tests/test_bit_exactness.py",
    "tests/parallel/",
    "tests/trainer_bridge/sync/",
    "tests/kernels/test_large_offsets.py",
    "tests/examples/",
    "tests/model/",
    "tests/trainer_bridge/",
    "tests/serving/",
    "tests/",
]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """The workers are forks too, so that the libraries are imported once for the whole run."""
    if not torch.cuda.is_available():
        processes.start_fork_server(*TRAINERS_LIBRARIES)
        subprocess.Popen = processes.Fork


def turn(item):
    """A test that waits for all others comes last, or it would hold up its worker's queue."""
    place = next((i for i, path in enumerate(LONGEST_FIRST) if item.nodeid.startswith(path)), 0)
    return bool(item.get_closest_marker("gpu_alone")), place


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu_alone"):  # Before xdist reads the groups.
            item.add_marker(pytest.mark.xdist_group("alone"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    yield
    items.sort(key=turn)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    on_gpu = item.get_closest_marker("gpu") and torch.cuda.is_available()
    with sharing_the_gpu() if on_gpu else nullcontext():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # It would walk torch and transformers again and again while they are imported.
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_finish():
    gc.freeze()  # A full collection of torch and transformers stalls a test for half a second.
    atexit.register(gc.unfreeze)  # Or Triton's bindings report their objects as leaked.


@pytest.fixture
def interpreter():
    if torch.cuda.is_available():
        pytest.skip("kernels are compiled, not interpreted, where there is a GPU")
