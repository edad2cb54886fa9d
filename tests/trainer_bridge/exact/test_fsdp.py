"""FSDP2 gathers bfloat16 weights, yet the routers must use their float32 masters."""

import subprocess
import sys

import pytest

from tests.servers import environment


@pytest.mark.parametrize(
    ("device", "count"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
def test_sharding_changes_no_bit(device, count, tmp_path):
    command = [sys.executable, "-m", "tests.trainer_bridge.exact.sharded_trainer", device]
    env = environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    ranks = [
        subprocess.Popen([*command, str(rank), str(count), tmp_path / "store"], env=env)
        for rank in range(count)
    ]
    try:
        assert [rank.wait(240) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
