import json
from unittest.mock import patch

import pytest
import torch

from examples import adapters, demo
from tests.processes import Fork


def run_demo(folder, *flags, script=demo):
    with patch("subprocess.Popen", Fork):
        status = script.main(["--out", str(folder), *flags])
    return status, [json.loads(line) for line in (folder / "metrics.jsonl").open()]


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    return run_demo(tmp_path_factory.mktemp("demo"))


def test_reward_climbs_from_chance(learned):
    status, rows = learned
    assert status == 0
    assert rows[0]["reward"] < 0.2
    assert min(row["reward"] for row in rows[-2:]) > 0.8
    assert max(row["staleness"] for row in rows) == 0
    assert max(row["kl"] for row in rows) <= (0 if torch.cuda.is_available() else 1e-9)


def test_nothing_is_learned_without_weight_sync(learned, tmp_path):
    status, rows = run_demo(tmp_path, "--no-sync", "--steps", str(len(learned[1])))
    assert status == 1
    assert max(row["reward"] for row in rows) < 0.25
    assert rows[-1]["kl"] > 1e-2


@pytest.mark.slow
def test_two_adapters_learn_opposite_tasks_through_one_sampler(tmp_path):
    """No answer earns more than 1 in the two tasks together, so no one policy could do this."""
    status, rows = run_demo(tmp_path, script=adapters)
    assert status == 0
    for name in "reward_up", "reward_down":
        assert rows[0][name] < 0.2 and rows[-1][name] > 0.8
    assert max(row["kl"] for row in rows) <= (0 if torch.cuda.is_available() else 1e-9)
