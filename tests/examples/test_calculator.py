import json
import statistics
from unittest.mock import patch

import pytest

from examples import calculator
from tests.processes import Fork


def run_calculator(folder, *flags):
    with patch("subprocess.Popen", Fork):
        status = calculator.main(["--out", str(folder), *flags])
    return status, [json.loads(line) for line in (folder / "metrics.jsonl").open()]


def mean(rows, name):
    return statistics.mean(row[name] for row in rows)


def test_episodes_are_carried_over_a_sync(tmp_path):
    _, (first, *later) = run_calculator(tmp_path, "--steps", "4")
    assert first["tool_use"] > 0 and first["staleness"] == 0 and first["carried_groups"] > 0
    assert first["max_gap"] < 1e-3
    assert mean(later, "staleness") > 0


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_reward_rises_by_using_the_tool_and_stays_flat_without_syncs(tmp_path):
    status, rows = run_calculator(tmp_path)
    assert status == 0 and mean(rows[:5], "reward") < 0.2
    assert mean(rows[:5], "tool_use") < 0.4 and mean(rows[-5:], "tool_use") > 0.8
    status, rows = run_calculator(tmp_path, "--no-sync", "--steps", str(len(rows)))
    assert status == 1 and mean(rows[-20:], "reward") < 0.15
