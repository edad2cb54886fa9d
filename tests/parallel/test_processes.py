"""How ranks start and end, and a server that mends its own placement."""

import os
from contextlib import chdir
from unittest.mock import MagicMock, Mock

import pytest

from sampler.errors import StartupError
from tests.checks import assert_all_follow, refused
from tests.engines import start_engine
from tests.parallel.cases import LOOPBACK, generate, generating, live_plan, torchrun, write_plan
from tests.processes import run_python, start_python
from tests.servers import CLI, free_port, patched, serve, wait_until, wait_until_gone
from tests.tiny import save_tiny
from trainer_bridge import SamplerClient

FLAGS = "--expert-parallel", 2, "--kv-tokens", 16384
ALSO_PLAIN = pytest.mark.parametrize("plain", [False, pytest.param(True, marks=pytest.mark.slow)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module", autouse=True)
def model(folder):
    return save_tiny(folder, "granitemoe")


@ALSO_PLAIN
def test_a_server_mends_a_bad_placement_and_a_dead_rank_then_fails_calls(
    folder, model, tmp_path, plain
):
    lopsided = write_plan(tmp_path / "plan.json", [[1] * 8] * 2)
    flags = "--placement", lopsided, "--max-experts", 8, "--rebalance-seconds", 0.01
    with (
        serve(folder, *FLAGS, *flags, plain=plain) as server,
        SamplerClient(server.address) as client,
    ):
        while "Moved" not in server.log:
            rollouts = generate(client, n=1, max_new_tokens=70)
        assert_all_follow(rollouts, model)
        assert any(0 in layer for layer in live_plan(server, tmp_path))

        [rank] = server.children()
        with generating(client) as future:
            rank.kill()
            with refused("INTERNAL", "rank 1 has died"):
                future.result(timeout=20)
        assert server.process.wait(60) == 1


@ALSO_PLAIN
def test_ranks_from_torchrun_serve_and_drain_together(folder, model, plain):
    flags, command = (*FLAGS, "--drain-seconds", 0.3), torchrun(2, "-m", "sampler.cli")
    with (
        serve(folder, *flags, command=command, env=LOOPBACK, plain=plain) as server,
        SamplerClient(server.address) as client,
    ):
        assert_all_follow(generate(client), model)
        ranks = server.children()
        assert len(ranks) == 2
        with generating(client) as future:
            for rank in ranks:
                rank.terminate()
            assert {rollout.finish_reason for rollout in future.result()} == {"abort"}
        assert server.process.wait(60) == 0


def test_ranks_that_loaded_different_weights_stop(tmp_path, capfd):
    """As on two hosts whose disks hold different checkpoints at one path."""
    for rank in "01":
        save_tiny(tmp_path / rank / "model", "granitemoe", seed=int(rank))
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **LOOPBACK}
    with chdir(tmp_path / "1"):
        follower = start_python(*CLI[1:], "serve", "model", *FLAGS, env={**env, "RANK": "1"})
    with follower:
        try:
            with (
                chdir(tmp_path / "0"),
                serve("model", *FLAGS, env={**env, "RANK": "0"}) as server,
                SamplerClient(server.address) as client,
                refused("INTERNAL", "rank 1 has died"),
            ):
                generate(client)
            assert follower.wait(60) == 1
        finally:
            follower.kill()
    assert "routes or tokens differ from rank 0's" in capfd.readouterr().err


def test_a_step_that_hangs_is_noticed_though_every_process_lives():
    script = """
import threading
from sampler.executor.launch import RankInfo
from sampler.executor.watchdog import Watchdog
watch = Watchdog(RankInfo(size=2))
failed = threading.Event()
watch.arm(0.1, lambda error: failed.set())
with watch.deadline("a step", 0.1):
    failed.wait()
"""
    run = run_python("-c", script)
    assert run.returncode == 1
    assert "a rank hangs: a step has made no progress" in run.stderr


def test_a_killed_server_leaves_no_rank_behind(folder):
    with serve(folder, *FLAGS, wait=False) as server:
        ranks = wait_until(server.children)
        server.process.kill()
        wait_until_gone(ranks)


@pytest.mark.parametrize(
    ("plan", "options", "cause"),
    [
        (None, {"expert_parallel": 9}, "from 1 to the model's 8 experts"),
        (None, {"max_experts": 3}, "puts 4 of a layer's experts on one rank, but --max-experts"),
        (None, {"expert_parallel": 1, "rebalance_seconds": 5}, "need --expert-parallel 2"),
        (
            None,
            {"expert_parallel": 1, "attention_parallel": "data"},
            "data needs --expert-parallel",
        ),
        (None, {"attention_parallel": "tensor"}, "must be replicated or data, not tensor"),
        (None, {"device": "cuda:0"}, "one GPU for each of the 2 ranks"),
        (None, {"rank_timeout": 0}, "--rank-timeout must be 1 or more"),
        ({"device_of_expert": "linear"}, {}, "plan.json: device_of_expert must be a list"),
        ({"device_of_expert": [[0, 1]] * 2}, {}, "plan.json: made for another model"),
        ({"device_of_expert": [[0] * 8] * 2, "model": "x"}, {}, "plan.json: made for another"),
        ({"device_of_expert": [[2] * 8] * 2}, {}, "plan.json: .* there are 2 devices"),
        ({"device_of_expert": [[0] * 8] * 2, "num_devices": 4}, {}, "made for 4 devices, not 2"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(folder, tmp_path, plan, options, cause):
    placement = plan and write_plan(tmp_path / "plan.json", **plan)
    with pytest.raises(StartupError, match=cause):
        start_engine(folder, **{"expert_parallel": 2, "placement": placement, **options})


def test_a_dense_model_is_refused(tmp_path):
    save_tiny(tmp_path, "llama")
    with pytest.raises(StartupError, match="no experts"):
        start_engine(tmp_path, expert_parallel=2)


HANGING = """
import time, torch
real = torch.distributed.all_reduce
def all_reduce(tensor, *rest):
    return time.sleep(999) if tensor.is_floating_point() else real(tensor, *rest)
torch.distributed.all_reduce = all_reduce
"""


def test_a_first_collective_that_hangs_ends_the_server_with_advice(folder):
    with serve(folder, *FLAGS, "--rank-timeout", 1, command=patched(HANGING), wait=False) as server:
        assert server.process.wait(120) == 1
        assert "first collective has made no progress" in server.log
        assert "NCCL_SOCKET_IFNAME" in server.log


@pytest.mark.parametrize(
    ("master", "interface"), [("other-host", "eth7"), ("this-host", None), ("127.0.0.1", "")]
)
def test_a_host_whose_name_is_loopback_finds_its_interface_or_says_what_to_set(
    folder, model, monkeypatch, master, interface
):
    """Name lookups, the routing table, the interfaces and the rendezvous are stand-ins."""
    addresses = {"this-host": "127.0.1.1", "other-host": "192.0.2.2"}
    route = MagicMock()
    route.__enter__.return_value.getsockname.return_value = "192.0.2.1", 5
    interfaces = {"lo": [Mock(address="127.0.0.1")], "eth7": [Mock(address="192.0.2.1")]}
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": master, "MASTER_PORT": "29500"}

    def rendezvous(*_, **__):
        raise StartupError(f"gloo is given '{os.environ.get('GLOO_SOCKET_IFNAME', '')}'")

    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr("torch.distributed.init_process_group", rendezvous)
    monkeypatch.setattr("socket.gethostname", lambda: "this-host")
    monkeypatch.setattr("socket.gethostbyname", addresses.get)
    monkeypatch.setattr("socket.socket", lambda *_: route)
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    outcome = "set GLOO_SOCKET_IFNAME" if interface is None else f"gloo is given '{interface}'"
    with pytest.raises(StartupError, match=outcome):
        start_engine(folder, expert_parallel=2)
