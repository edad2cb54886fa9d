"""FSDP2 gathers bfloat16 weights, yet the routers must use their float32 masters."""

import pytest

from tests.processes import run_ranks


@pytest.mark.parametrize(
    ("device", "count"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
def test_sharding_changes_no_bit(device, count, tmp_path):
    command = "tests.trainer_bridge.exact.sharded_trainer", device, count, tmp_path / "store"
    assert all("same bits" in output for output in run_ranks(count, *command))
