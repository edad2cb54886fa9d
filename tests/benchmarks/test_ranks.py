"""The check and the estimate for owners of several GPUs."""

import json
from itertools import count

import pytest
import torch

from benchmarks import estimate, ranks, workloads
from benchmarks.estimate import LARGE, MEASURED, Setting
from sampler.model.weights import allocate_weights
from sampler_kernels.formats import format_named
from tests.benchmarks.test_recorded import TINY
from tests.processes import Fork, environment


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*flags):
        words = TINY, "--ranks", 2, "--device", "cpu", "--kv-tokens", 8192, "--runs", "tail", *flags
        monkeypatch.setattr("sys.argv", ["ranks", *map(str, words)])
        status = ranks.main()
        return status, list(map(json.loads, capsys.readouterr().out.splitlines()))

    monkeypatch.setattr("subprocess.Popen", Fork)
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    for name in "grpo", "tail":
        monkeypatch.setitem(workloads.WORKLOADS, name, workloads.Workload(8, 2, [24]))
    return run


@pytest.mark.slow
def test_every_layout_agrees_at_both_depths_and_is_timed(run):
    status, lines = run("--check-layers", 1)
    assert status == 0 and all(line["same"] and line["tokens"] == 48 for line in lines)
    assert [(line["model"], line["layout"], line["kv_tokens"]) for line in lines] == [
        ("tiny, 1 layers", "one rank", 8192),
        ("tiny, 1 layers", "replicated", 8192),
        ("tiny, 1 layers", "data", 16384),
        ("tiny, 2 layers", "replicated", 8192),
        ("tiny, 2 layers", "data", 16384),
    ]


@pytest.mark.slow
def test_a_difference_after_a_move_fails_the_check(run, monkeypatch):
    calls = count()
    monkeypatch.setattr(ranks, "outcomes", lambda *_: [next(calls) == 3])
    status, lines = run("--layers", 1)
    assert (status, [line["same"] for line in lines]) == (1, [True, False, True])


@pytest.mark.parametrize("flags", [("--ranks", 1), ("--layers", 3), ("--check-layers", 0)])
def test_a_check_that_cannot_work_is_refused(run, capsys, flags):
    with pytest.raises(SystemExit):
        run(*flags)
    assert "2 ranks or more, 1 to 2 layers" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["auto", "bf12"])
def test_the_estimate_counts_the_bytes_that_the_loader_allocates(name):
    weights = allocate_weights(
        LARGE, torch.device("meta"), torch.bfloat16, None, format_named(name)
    )
    assert estimate.weight_bytes(LARGE, 1, name) == pytest.approx(weights.nbytes, rel=0.002)


def test_the_estimate_gives_back_the_step_that_it_was_scaled_from():
    """The profile of long-prompt has 256 rows on 65,536 distinct tokens, and 510 us a layer."""
    step = estimate.step(MEASURED, Setting(ranks=1, context=256), 256)
    assert step.link_ms == 0
    assert step.milliseconds == pytest.approx((48 * 510 + 371) / 1000, rel=0.03)
