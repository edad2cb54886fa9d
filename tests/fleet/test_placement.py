"""`trace`, `profile` and `move` through the front end of two replicas, each of two ranks."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from sampler.cli.main import main
from sampler.placement.files import read_profile, read_trace
from sampler_protos.channels import Endpoint, open_channel
from sampler_protos.v1 import placement_pb2 as pb
from sampler_protos.v1.placement_pb2_grpc import PlacementStub
from tests.fleet import cases
from tests.fleet.cases import assert_versions_hold, flat, in_order, new_prompts, prompts
from tests.parallel.cases import cli, live_plan, move, write_plan
from tests.servers import serve, wait_until
from tests.tiny import save_tiny, tiny_model
from tests.trainer_bridge.sync.cases import stalled_sync
from trainer_bridge import SamplerClient

LINEAR, STRIPED, LOPSIDED = [[0] * 4 + [1] * 4] * 2, [[1, 0] * 4] * 2, [[1] * 6 + [0] * 2] * 2
TIMEOUT = 8

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    model = save_tiny(folder, "qwen3_moe")
    flags = "--replicas", 2, "--expert-parallel", 2, "--max-experts", 6, "--kv-tokens", 16384
    with (
        serve(folder, *flags, "--replica-timeout", TIMEOUT) as server,
        SamplerClient(server.address) as client,
    ):
        yield server, client, model


@pytest.fixture
def fleet(running, tmp_path):
    """Whole, and with linear placement."""
    cases.wait_until_whole(running[1])
    assert move(running[0], tmp_path, LINEAR) == 0
    return running


def plans(server, folder):
    return [live_plan(server, folder, "--replica", index) for index in (0, 1)]


def restarts(client):
    return [replica.restarts for replica in client.status().replicas]


def kill(server, client, index):
    before = restarts(client)[index]
    cases.replica_process(server, index).kill()
    wait_until(lambda: restarts(client)[index] > before)


@contextmanager
def both_generating(client, model):
    # A replica has room for 9, so each gets some however slow it seems.
    stream = client.stream(new_prompts(10), max_new_tokens=1900, ignore_eos=True, routes=True)
    cases.wait_until_generating(client)
    try:
        yield
    finally:
        stream.abort()
    assert_versions_hold(in_order(stream), {client.status().weight_version: model})


def test_one_replica_is_measured_and_moved_while_both_generate(fleet, tmp_path):
    server, client, model = fleet
    trace, profile, plan = (tmp_path / name for name in ("t.npz", "profile.json", "plan.json"))
    one = "--replica", 1
    with both_generating(client, model):
        assert cli(server, "trace", "--out", trace, "--steps", 4, *one) == 0
        assert cli(server, "profile", "--out", profile, "--tokens", 4, "--seconds", 0.02, *one) == 0
        assert main(["place", f"--trace={trace}", f"--profile={profile}", f"--out={plan}"]) == 0
        assert cli(server, "move", "--plan", plan, *one) == 0
        assert plans(server, tmp_path) == [LINEAR, json.loads(plan.read_text())["device_of_expert"]]
        assert move(server, tmp_path, LOPSIDED) == 0
        assert move(server, tmp_path, STRIPED, "--replica", 0) == 0
        assert plans(server, tmp_path) == [STRIPED, LOPSIDED]
    assert read_trace(trace).counts.shape == (4, 2, 8)
    assert [(device.name, device.max_experts) for device in read_profile(profile).devices] == [
        (f"replica 1, rank {rank} (cpu)", 6) for rank in (0, 1)
    ]


def test_a_trace_comes_from_the_replica_that_has_work(fleet, tmp_path):
    server, client, _ = fleet
    flags = "--out", tmp_path / "t.npz", "--steps", 2, "--seconds", 86400
    with ThreadPoolExecutor(1) as pool:
        tracing = pool.submit(cli, server, "trace", *flags)
        while not tracing.done():  # Each call is two steps, whichever of them comes first.
            [[rollout]] = client.generate(prompts(1), max_new_tokens=2, seed=0, routes=True)
    counts = read_trace(tmp_path / "t.npz").counts.sum(axis=0)
    for layer in range(2):
        assert (counts[layer] == np.bincount(rollout.routes[:, layer].ravel(), minlength=8)).all()


def test_commands_that_cannot_work_say_why_and_change_nothing(fleet, tmp_path, capsys):
    server, client, _ = fleet
    out, before = ("--out", tmp_path / "out"), restarts(client)
    for command, cause in [
        (
            lambda: move(server, tmp_path, [[0] * 8] * 2),
            "8 experts on rank 0, which has room for 6",
        ),
        (lambda: move(server, tmp_path, STRIPED, "--replica", 2), "must be from 0 to 1, not 2"),
        (lambda: cli(server, "trace", *out, "--seconds", 0.05), "no step ran in 0.05 s"),
        (lambda: cli(server, "trace", *out, "--steps", 10**8), "steps must be from 1 to"),
        (lambda: cli(server, "profile", *out, "--tokens", 10**6), "tokens must be from 1 to"),
    ]:
        assert command() == 1
        assert cause in capsys.readouterr().err
    client.sleep()
    assert move(server, tmp_path, STRIPED) == 1
    client.wake()
    assert "asleep" in capsys.readouterr().err
    assert plans(server, tmp_path) == [LINEAR, LINEAR] and restarts(client) == before


def test_a_move_waits_for_an_update_under_way(fleet, tmp_path):
    (server, client, model), other = fleet, tiny_model("qwen3_moe", 1)
    with ThreadPoolExecutor(1) as pool:
        with stalled_sync(client, other, bucket_bytes=30_000) as syncing:
            moving = pool.submit(move, server, tmp_path, STRIPED)
            with pytest.raises(TimeoutError):
                moving.result(0.5)
        assert moving.result() == 0
    rollouts = flat(client.generate(prompts(8), max_new_tokens=2))
    assert_versions_hold(rollouts, {syncing.result(): other})
    client.sync_weights(model)


def test_a_long_profile_is_no_stall_and_a_cancelled_trace_ends(fleet):
    server, client, model = fleet
    before = restarts(client)
    with open_channel(Endpoint(address=server.address)) as channel:
        service = PlacementStub(channel)
        for _ in range(20):  # More than a replica has threads for.
            with pytest.raises(Exception, match="DEADLINE_EXCEEDED"):
                service.Trace(pb.TraceRequest(steps=1, seconds=86400), timeout=0.1)
        with both_generating(client, model):
            service.Profile(pb.ProfileRequest(tokens=4, seconds=TIMEOUT + 1), timeout=60)
    assert restarts(client) == before


def test_a_restarted_replica_takes_its_last_plan_even_one_that_it_missed(fleet, tmp_path, capsys):
    server, client, model = fleet
    version = client.sync_weights(model)

    assert move(server, tmp_path, LOPSIDED, "--replica", 1) == 0
    assert move(server, tmp_path, [[0] * 8] * 2) == 1  # A refused plan is not kept.
    kill(server, client, 1)
    cases.wait_until_whole(client)
    assert plans(server, tmp_path) == [LINEAR, LOPSIDED]

    config = Path(client.status().model, "config.json")
    hidden = config.rename(tmp_path / "hidden")  # So that the replica cannot come back yet.
    try:
        kill(server, client, 0)
        for command in [
            lambda: move(server, tmp_path, LINEAR, "--replica", 0),
            lambda: cli(server, "move", "--save", tmp_path / "out"),
            lambda: cli(server, "profile", "--out", tmp_path / "out"),
            lambda: cli(server, "trace", "--out", tmp_path / "out", "--replica", 0),
        ]:
            assert command() == 1
            assert "replica 0 is restarting" in capsys.readouterr().err
        assert move(server, tmp_path, STRIPED) == 0
    finally:
        hidden.rename(config)
    cases.wait_until_whole(client)
    assert plans(server, tmp_path) == [STRIPED, STRIPED]
    with both_generating(client, model):
        assert client.status().weight_version == version


def test_a_move_that_only_some_replicas_can_make_names_the_others(tmp_path, capsys):
    save_tiny(tmp_path, "qwen3_moe")
    start = write_plan(tmp_path / "start.json", LOPSIDED)
    flags = "--replicas", 2, "--expert-parallel", 2, "--placement", start, "--kv-tokens", 1024
    with serve(tmp_path, *flags) as server, SamplerClient(server.address) as client:
        write_plan(start, LINEAR)  # So that the replacement has room for fewer experts on rank 1.
        kill(server, client, 1)
        cases.wait_until_whole(client)
        target = [row[::-1] for row in LOPSIDED]
        assert move(server, tmp_path, target) == 1
        assert "all replicas have moved except replica 1: " in capsys.readouterr().err
        assert plans(server, tmp_path) == [target, LINEAR]
