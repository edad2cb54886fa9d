import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(scope="module", autouse=True)
def fresh_accelerate():
    """accelerate keeps its settings for the whole process, and other tests choose differently."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
