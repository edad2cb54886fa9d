import gc
import os

import pytest
import torch

# Without a GPU, Triton's interpreter runs the kernels. It is chosen when they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Tests and their servers run side by side, and torch's threads spin when they outnumber the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # A full collection of torch and transformers stalls a test for half a second.


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture
def interpreter():
    if torch.cuda.is_available():
        pytest.skip("kernels are compiled, not interpreted, where there is a GPU")
