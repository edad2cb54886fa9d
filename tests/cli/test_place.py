"""`place` and `report`, as real processes."""

import json
import re
import shutil

import numpy as np
import pytest

from tests.placement.cases import PLAN, PROFILE, TRACE, WHOLE_STEP
from tests.processes import run_python


def cli(command, **flags):
    flags = {"trace": TRACE, "profile": PROFILE} | flags
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    return run_python("-m", "sampler.cli", command, *words)


def test_place_spares_the_slow_device_and_predicts_the_gain(tmp_path):
    np.savez(tmp_path / "trace.npz", counts=[[[1, 2, 3, 40]]])
    result = cli("place", trace=tmp_path / "trace.npz", out=tmp_path / "plan.json")
    assert (result.returncode, result.stderr) == (0, "")
    # Linear leaves load 64 on the slow device; the best plan has 64 on the fast one.
    assert "0.066 ms -> 0.040 ms (39.4% less)" in result.stdout
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["model"] == "toy"
    (ids,) = plan["device_of_expert"]
    assert (sorted(ids[:3]), ids[3]) == ([0, 1, 1], 0)


def test_place_improves_a_plan_in_place_unless_moves_cost_too_much(tmp_path):
    plan = shutil.copy(PLAN, tmp_path)
    assert "0 of 8 experts" in cli("place", start=plan, out=plan, move_microseconds=20).stdout
    # 30 + 30 + 30 + 48 before; the 48 becomes 30.
    assert "0.069 ms -> 0.060 ms (13.0% less)" in cli("place", start=plan, out=plan).stdout
    assert json.loads((tmp_path / PLAN.name).read_text()) != json.loads(PLAN.read_text())


def test_place_and_report_cover_the_whole_step_if_the_profile_does(tmp_path):
    plan, page = tmp_path / "plan.json", tmp_path / "report.html"
    assert "whole step" not in cli("place", start=PLAN, out=plan).stdout
    assert cli("place", profile=WHOLE_STEP, start=PLAN, out=plan).stdout.splitlines()[1:] == [
        "Predicted MoE time per step on this trace: 0.069 ms -> 0.060 ms (13.0% less).",
        "Predicted whole step: 0.100 ms -> 0.091 ms (9.0% less).",
        "Against equal shares of the sequences too: 0.120 ms -> 0.091 ms (24.2% less).",
    ]
    cli("report", profile=WHOLE_STEP, before=PLAN, plan=plan, out=page)
    text = page.read_text(encoding="utf-8")
    assert "Predicted time per step goes from 0.100 ms to 0.091 ms:\n<b>9.0% less</b>" in text
    assert "sequences</td><td>0.069</td><td>0.051</td>" in text
    assert "20, 12 sequences of 512 tokens" in text


def test_a_profile_that_ends_too_early_gives_a_warning(tmp_path):
    short = tmp_path / "short.json"
    short.write_text(PROFILE.read_text().replace("[0, 16, 32, 64]", "[0, 4, 8, 16]"))
    warning = "Loads reach 48, but the profile ends at 16"
    assert warning in cli("place", profile=short, out=tmp_path / "plan.json").stderr
    cli("report", profile=short, plan=PLAN, out=tmp_path / "report.html")
    assert warning in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_report_is_self_contained_and_shows_the_cost_models_figures(tmp_path):
    profile = tmp_path / "profile.json"
    profile.write_text(PROFILE.read_text().replace("gpu1", "<spare> & slow"))
    assert cli("report", profile=profile, plan=PLAN, out=tmp_path / "report.html").returncode == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "from 0.060 ms to 0.069 ms:\n<b>15.0% more</b>" in page
    assert "times only the experts" in page
    assert "<td>2.0 → 2.5</td>" in page  # experts per layer on gpu0
    assert "<td>38% → 50%</td>" in page  # gpu0 is last once and ties once in four; then twice
    assert "layer 1, expert 1: 17.5 tokens" in page
    assert "layer 0, expert 3: &lt;spare&gt; &amp; slow" in page
    assert page.count("<polyline") == 2
    assert not re.search(r"<spare>|<script|src=|href=|url\(|\bnan\b", page)


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("place", {"profile": PLAN}, "plan-v1.json: the file has no 'devices'"),
        ("place", {"out": "missing/plan.json"}, "there is no folder missing"),
        ("report", {"plan": TRACE}, "trace-v1.npz: cannot be read as JSON"),
    ],
)
def test_a_refusal_is_one_line_and_keeps_the_old_output(tmp_path, command, flags, cause):
    out = tmp_path / "out"
    out.write_text("old")
    result = cli(command, **{"out": out} | flags)
    assert result.returncode == 1
    assert cause in result.stderr and result.stderr.count("\n") == 1
    assert out.read_text() == "old"


def test_an_input_is_never_overwritten(tmp_path):
    plan = shutil.copy(PLAN, tmp_path)
    assert "it is also an input" in cli("report", plan=plan, out=plan).stderr
    assert (tmp_path / PLAN.name).read_text() == PLAN.read_text()
