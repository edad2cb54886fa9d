import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_with_nan_scratch():
    """Every `torch.empty` is full of NaN, so an output that a kernel leaves unwritten shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
