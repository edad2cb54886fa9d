import json

import pytest

from examples import distill


@pytest.mark.slow
def test_the_kl_from_a_read_only_teacher_falls(tmp_path):
    assert distill.main(["--out", str(tmp_path)]) == 0
    first, *_, last = map(json.loads, (tmp_path / "metrics.jsonl").open())
    assert first["teacher_kl"] > 2 and abs(last["teacher_kl"]) < 0.2
    assert first["reward"] < 0.2 and last["reward"] > 0.9
