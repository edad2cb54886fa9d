"""A program written against release 0.1.0 still runs.

What only a fleet or several ranks show is checked beside their other tests, on their servers.
"""

import pytest

from sampler.cli.main import main
from sampler_kernels.backends import UnsupportedError
from tests.engines import start_engine
from tests.surface import describe
from tests.surface.compatibility import assert_kept
from tests.surface.describe import stored_file
from tests.tiny import save_tiny
from trainer_bridge import load_rollouts


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with describe.serve_fixed_model(tmp_path_factory.mktemp("fixed")) as server:
        yield server


def test_the_bridge_keeps_its_names_and_signatures():
    assert_kept("trainer_bridge", describe.bridge())


def test_the_trl_trainer_keeps_its_arguments():
    pytest.importorskip("trl")
    assert_kept("trl", describe.trl_trainer())


def test_back_ends_keep_their_types():
    assert_kept("back ends", describe.back_end_types())


def unsupported(device, dtype):
    raise UnsupportedError(f"the plugin was offered {device.type} and {dtype}")


@pytest.mark.parametrize("kind", ["moe", "attention"])
def test_back_ends_are_found_by_their_entry_points(kind, tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[moe_sampler.{kind}_backends]\nplugin = {__name__}:unsupported\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    save_tiny(tmp_path / "model", "mixtral")
    with pytest.raises(Exception, match=r"the plugin was offered cpu and torch\.float32"):
        start_engine(tmp_path / "model", **{f"{kind}_backend": "plugin"})


def test_every_command_keeps_its_flags_defaults_and_choices():
    assert_kept("commands", describe.commands())


def test_the_wire_keeps_its_fields_enums_and_rpcs():
    assert_kept("wire", describe.wire())


def test_a_server_keeps_its_json_keys_health_names_and_metrics(server):
    assert_kept("server", describe.lone_server(server))


def test_a_seed_keeps_its_random_numbers(server):
    assert_kept("draws", describe.draws(server))


def test_the_version_1_files_are_unchanged():
    assert_kept("stored files", describe.stored_files())


def test_version_1_rollouts_traces_profiles_and_plans_open(tmp_path):
    """Tuning tables and the examples' checkpoints have no public reader: their own tests do it."""
    assert len(load_rollouts(stored_file("rollouts-v1.parquet"))) > 0
    names = {"trace": "trace-v1.npz", "profile": "profile-v1.json", "plan": "plan-v1.json"}
    inputs = [f"--{flag}={stored_file(name)}" for flag, name in names.items()]
    assert main(["report", *inputs, f"--out={tmp_path / 'report.html'}"]) == 0
    assert "0.069 ms" in (tmp_path / "report.html").read_text(encoding="utf-8")
