"""What the commands do with a terminal, a closed pipe and a server that has its defaults."""

import json
import os
import pty
import subprocess
import tomllib
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import numpy as np
import pytest

from sampler.cli import placement_calls
from sampler.cli.main import main
from sampler.placement.files import read_profile
from sampler_protos.v1.placement_pb2 import ProfileResponse
from tests.checks import assert_all_follow
from tests.parallel.cases import cli, generate, generating, live_plan
from tests.placement.cases import PROFILE, TRACE
from tests.processes import ROOT, environment, start_python
from tests.servers import CLI, serve
from tests.tiny import save_tiny
from trainer_bridge import SamplerClient


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = save_tiny(folder, "qwen3_moe")
    with serve(folder, "--expert-parallel", 2, "--kv-tokens", 16384) as server:
        server.model = model
        yield server


def test_version_is_the_projects(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"moe-sampler {project['version']}\n"


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_ends_a_command_quietly(server, unbuffered):
    read, write = os.pipe()
    os.close(read)
    command, env = (
        [*CLI, "status", "--address", server.address],
        environment(PYTHONUNBUFFERED=unbuffered),
    )
    with open(write) as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=env)
    assert (result.returncode, result.stderr) == (141, b"")


def on_a_terminal(server, *words):
    """A command's stdout, which is a pipe, and its stderr, which is a terminal."""
    ours, theirs = pty.openpty()
    with open(theirs, "w") as terminal:
        command = "-m", "sampler.cli", *words, "--address", server.address
        process = start_python(
            *command, env={"TERM": "xterm"}, stdout=subprocess.PIPE, stderr=terminal
        )
    shown = b""
    with process, open(ours, "rb", buffering=0) as screen:
        with suppress(OSError):  # How a terminal says that its other end has closed.
            while data := screen.read(4096):
                shown += data
        return process.stdout.read(), shown.decode()


def test_generate_and_trace_show_progress_only_on_a_terminal(server, tmp_path, capsys):
    words = "generate", "--ids", "5,6", "7", "-n", 2, "--max-new-tokens", 3, "--seed", 0
    out, shown = on_a_terminal(server, *words)
    assert "Rollouts" in shown and "4/4" in shown
    assert cli(server, *words) == 0
    piped = capsys.readouterr()
    assert piped.out == out and "Rollouts" not in piped.err

    with SamplerClient(server.address) as client, generating(client):
        out, shown = on_a_terminal(server, "trace", "--out", tmp_path / "t.npz", "--steps", 5)
    assert "Steps" in shown and "/5" in shown and "5 of 5 steps" in out


def test_the_default_plan_fits_a_default_server(server, tmp_path):
    trace, profile, plan = (tmp_path / name for name in ("t.npz", "profile.json", "plan.json"))
    assert cli(server, "profile", "--out", profile, "--seconds", 0.02) == 0
    stored = json.loads(profile.read_text())
    assert stored["version"] == 1 and stored["noise"] > 0
    # One expert is so busy that its rank should hold as few others as the rooms allow.
    np.savez(trace, counts=[[[400, 9, 9, 9, 9, 9, 9, 9]] * 2])
    assert main(["place", f"--trace={trace}", f"--profile={profile}", f"--out={plan}"]) == 0
    assert cli(server, "move", "--plan", plan) == 0
    assert live_plan(server, tmp_path) == json.loads(plan.read_text())["device_of_expert"]
    with SamplerClient(server.address) as client:
        assert_all_follow(generate(client), server.model)


@pytest.mark.parametrize(
    ("slower", "noise", "warns"),
    [(1.05, 0.1, True), (1.05, 0.01, False), (1.01, None, True), (1.05, None, False)],
)
def test_place_warns_if_devices_differ_by_less_than_the_noise(
    tmp_path, capsys, slower, noise, warns
):
    stored = json.loads(PROFILE.read_text()) | {"noise": noise}
    first, second = stored["devices"]
    second["microseconds"] = [time * slower for time in first["microseconds"]]
    (profile := tmp_path / "profile.json").write_text(json.dumps(stored))
    assert (
        main(["place", f"--trace={TRACE}", f"--profile={profile}", f"--out={tmp_path / 'p'}"]) == 0
    )
    assert ("less than the noise" in capsys.readouterr().err) == warns


def test_one_disturbed_timing_shows_as_noise_and_not_as_speed(tmp_path, monkeypatch):
    def reply(time):
        device = {"name": "gpu", "max_experts": 4, "microseconds": [0, time]}
        rest = {"context": 9, "sequences": [4], "microseconds": time, "equal_microseconds": time}
        return ProfileResponse(tile=16, load=[0, 16], devices=[device], rest=rest)

    replies = map(reply, [50, 10, 10, 10])
    service = SimpleNamespace(Profile=lambda *_, **__: next(replies))
    monkeypatch.setattr(placement_calls, "placement_service", lambda _: nullcontext(service))
    assert main(["profile", f"--out={tmp_path / 'p'}"]) == 0
    profile = read_profile(tmp_path / "p")
    assert profile.devices[0].microseconds == (0, 10)
    assert (profile.rest.microseconds, profile.noise) == (10, 2)
