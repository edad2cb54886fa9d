"""Every rank of every replica takes weights from the trainer, on the stand-ins of `fake_gpus`."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from sampler_protos.transfer import nccl
from tests import fake_gpus
from tests.checks import refused
from tests.fleet import cases
from tests.processes import children, run_python
from tests.servers import Shared, serve, wait_until
from tests.tiny import save_tiny, tiny_model
from tests.trainer_bridge.sync.cases import at_third_chunk
from trainer_bridge import SamplerClient, SamplerError
from trainer_bridge.sync import sender, transports

APART, TOGETHER, ONE_ENGINE = "a,b;c,d", "a,a;a,a", "a,b"
# No wait in these tests is ended by the lease, unless a test shortens it.
OPTIONS = {"bucket_bytes": 200_000, "lease": 3600, "timeout": 120}
slow = partial(pytest.param, marks=pytest.mark.slow)
# Over NCCL it dies while all other ranks wait in a broadcast, and over IPC between two chunks.
DYING_TRAINER = """
import itertools, os, sys
from safetensors.torch import load_file
from tests import fake_gpus
from tests.servers import wait_until
from trainer_bridge import SamplerClient
from trainer_bridge.sync import sender

def broadcast(library, *arguments, real=fake_gpus.Library.ncclBroadcast):
    [own] = library.communicators.values()
    if own.count == 2:
        wait_until(lambda: len(list(own.folder.glob("in-3-*"))) == own.size - 1)
        os.kill(os.getpid(), 9)
    return real(library, *arguments)

def checksum(data, real=sender.checksum, count=itertools.count()):
    return real(data) if next(count) < 3 else os.kill(os.getpid(), 9)

fake_gpus.Library.ncclBroadcast, sender.checksum = broadcast, checksum
fake_gpus.install()
weights = load_file(sys.argv[2] + "/model.safetensors")
SamplerClient(sys.argv[1]).sync_weights(weights, bucket_bytes=200_000, lease=3600)
"""


@contextmanager
def start(folder, gpus):
    models = [save_tiny(folder, "qwen3_moe"), tiny_model("qwen3_moe", 1)]
    replicas = gpus.count(";") + 1
    flags = "--replicas", replicas, "--expert-parallel", 2, "--kv-tokens", 8192
    env = {"FAKE_GPUS": gpus, "FAKE_GPU_FOLDER": str(folder)}
    with (
        serve(folder, *flags, command=fake_gpus.COMMAND, env=env) as server,
        SamplerClient(server.address) as client,
    ):
        yield SimpleNamespace(**locals())


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with (
        Shared(lambda: start(tmp_path_factory.mktemp("apart"), APART)) as apart,
        Shared(lambda: start(tmp_path_factory.mktemp("together"), TOGETHER)) as together,
        Shared(lambda: start(tmp_path_factory.mktemp("one"), ONE_ENGINE)) as one,
    ):
        yield {APART: apart, TOGETHER: together, ONE_ENGINE: one}


@pytest.fixture
def connect(shared, monkeypatch):
    """Gives a whole server on model 0, and puts this process on a GPU as its trainer."""

    def connect(gpus, trainer):
        rig = shared[gpus].get()
        monkeypatch.setenv("FAKE_GPUS", trainer)
        monkeypatch.setenv("FAKE_GPU_FOLDER", str(rig.folder))
        fake_gpus.install(monkeypatch.setattr)
        cases.wait_until_whole(rig.client)
        rig.client.sync_weights(rig.models[0], transport="grpc", version=0, mode="abort")
        clients.append(SamplerClient(rig.server.address))
        return rig, clients[-1]

    clients = []
    yield connect
    for client in clients:
        client.close()


def assert_all_serve(rig, version):
    """Every replica that is ready has model `version % 2`, in the experts of both its ranks."""
    for rollouts in cases.from_every_replica(rig.client):
        cases.assert_versions_hold(rollouts, {version: rig.models[version % 2]})


def communicators(rig):
    """The size of each that has been made, oldest first."""
    folders = sorted(rig.folder.glob("nccl-*"), key=lambda f: (f / "rank-0").stat().st_mtime_ns)
    return [len(list(folder.glob("rank-*"))) for folder in folders]


def rank_process(rig, replica, rank):
    first = cases.replica_process(rig.server, replica)
    forked = SimpleNamespace(pid=first.pid, forked=rig.server.process.forked)
    return children(forked)[0] if rank else first


@pytest.mark.parametrize(
    ("gpus", "trainer", "transport", "made"),
    [
        (APART, "t", "nccl", [5]),
        (APART, "a", "nccl", [4]),  # The rank that is beside the trainer reads by IPC.
        slow(APART, "d", "nccl", [4]),
        (TOGETHER, "a", "ipc", []),
        (ONE_ENGINE, "t", "nccl", [3]),
        slow(ONE_ENGINE, "b", "nccl", [2]),
        (ONE_ENGINE, "a", "ipc", []),  # Rank 0 passes the chunks on.
    ],
)
def test_all_ranks_take_the_bytes_from_the_trainer(connect, gpus, trainer, transport, made):
    rig, client = connect(gpus, trainer)
    before = communicators(rig)
    for version, staging in (1, "auto"), (2, "host"), (3, "in_place"):
        assert client.sync_weights(rig.models[version % 2], staging=staging, **OPTIONS) == version
        report = client.last_sync
        assert report.transport == transport and report.sent_bytes < 1.02 * report.weight_bytes
        assert_all_serve(rig, version)
    assert communicators(rig) == before + made


def test_an_older_clients_communicator_has_only_rank_0(connect, monkeypatch):
    def as_in_0_1_0(transport, *arguments):
        allocate(transport, *arguments)
        transport.begin.nccl.ClearField("trainer")

    rig, client = connect(ONE_ENGINE, "t")
    allocate = transports.Nccl.allocate
    client.sync_weights(rig.models[0], version=0, **OPTIONS)
    monkeypatch.setattr(transports.Nccl, "allocate", as_in_0_1_0)
    client.sync_weights(rig.models[1], **OPTIONS)
    assert communicators(rig)[-2:] == [3, 2]
    assert_all_serve(rig, 1)


def test_ipc_to_replicas_on_other_gpus_is_refused_by_both_ends(connect, monkeypatch):
    rig, client = connect(APART, "a")
    with refused("INVALID_ARGUMENT", "different GPUs; use 'nccl'"):
        client.sync_weights(rig.models[1], transport="ipc")
    monkeypatch.setattr(transports, "choose", lambda *_: "ipc")  # As an older client does.
    with pytest.warns(UserWarning, match="different GPUs; syncing over gRPC from now on"):
        client.sync_weights(rig.models[1])
    assert_all_serve(rig, 1)


@pytest.mark.parametrize(("gpus", "trainer"), [(APART, "b"), (TOGETHER, "a")])
def test_a_bad_update_changes_no_rank(connect, monkeypatch, gpus, trainer):
    rig, client = connect(gpus, trainer)
    state = rig.models[1].state_dict()
    with refused("INVALID_ARGUMENT", "model.norm.weight holds NaN"):
        client.sync_weights(state | {"model.norm.weight": torch.full((64,), torch.nan)}, **OPTIONS)
    with monkeypatch.context() as patch, refused("DATA_LOSS", "checksum"):
        patch.setattr(sender, "checksum", lambda _: 1)
        client.sync_weights(state, **OPTIONS)
    assert_all_serve(rig, 0)
    client.sync_weights(state, **OPTIONS)
    assert_all_serve(rig, 1)


@pytest.mark.slow
def test_a_broadcast_that_never_comes_ends_with_the_lease(connect, monkeypatch):
    rig, client = connect(APART, "t")
    client.sync_weights(rig.models[0], version=0, **OPTIONS)
    with monkeypatch.context() as patch, refused("ABORTED", "did not answer within 1 s"):
        patch.setattr(nccl.Communicator, "broadcast", lambda *_: None)
        client.sync_weights(rig.models[1], transport="nccl", lease=1)
    assert_all_serve(rig, 0)


@pytest.mark.slow
def test_rollouts_go_on_between_the_chunks_of_a_broadcast(connect, monkeypatch):
    rig, client = connect(APART, "t")
    stream = client.stream(cases.prompts(2), max_new_tokens=1500, seed=1, ignore_eos=True)

    def wait_for_tokens():
        before = client.status().generated_tokens
        wait_until(lambda: client.status().generated_tokens > before + 4)

    at_third_chunk(monkeypatch, wait_for_tokens)
    client.sync_weights(rig.models[1], mode="abort", staging="host", **OPTIONS)
    cases.assert_versions_hold([r for r in stream if r.token_ids], {0: rig.models[0]})
    assert_all_serve(rig, 1)


@pytest.mark.slow
def test_sleep_gives_up_the_communicator_and_a_sleeping_fleet_takes_a_broadcast(connect):
    rig, client = connect(APART, "t")
    client.sync_weights(rig.models[0], version=0, **OPTIONS)
    before = communicators(rig)
    client.sleep(deep=True)
    client.sync_weights(rig.models[1], **OPTIONS)
    client.wake()
    assert communicators(rig) == [*before, 5]
    assert_all_serve(rig, 1)


@pytest.mark.parametrize(
    ("gpus", "trainer"), [(APART, "b"), slow(TOGETHER, "a"), slow(ONE_ENGINE, "t")]
)
def test_a_killed_trainer_leaves_the_old_version_serving(connect, tmp_path, gpus, trainer):
    rig, client = connect(gpus, trainer)
    save_tiny(tmp_path, "qwen3_moe", 1)
    assert run_python("-c", DYING_TRAINER, rig.server.address, tmp_path).returncode == -9
    assert_all_serve(rig, 0)
    client.sync_weights(rig.models[1], **OPTIONS)
    assert_all_serve(rig, 1)
    assert not any(replica.restarts for replica in client.status().replicas)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_loss_breaks_the_broadcast_for_all_and_the_next_one_works(connect, monkeypatch, rank):
    rig, client = connect(APART, "t")
    at_third_chunk(monkeypatch, rank_process(rig, 1, rank).kill)
    with refused("ABORTED", "a replica was lost"):
        client.sync_weights(rig.models[1], transport="nccl", **OPTIONS)
    assert_all_serve(rig, 0)
    client.sync_weights(rig.models[1], transport="nccl", **OPTIONS)
    assert_all_serve(rig, 1)
    cases.wait_until_whole(client)
    client.sync_weights(rig.models[0], transport="nccl", **OPTIONS)
    assert communicators(rig)[-1] == 5
    assert_all_serve(rig, 2)


@pytest.mark.slow
def test_auto_repeats_a_broken_broadcast_over_grpc(connect, monkeypatch):
    rig, client = connect(APART, "t")
    at_third_chunk(monkeypatch, rank_process(rig, 0, 0).kill)
    with pytest.warns(UserWarning, match="a replica was lost.*over gRPC this time"):
        assert client.sync_weights(rig.models[1], **OPTIONS) == 1
    cases.wait_until_whole(client)
    assert_all_serve(rig, 1)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_over_ipc_the_others_commit_and_the_lost_one_catches_up(connect, monkeypatch, rank):
    rig, client = connect(TOGETHER, "a")
    restarts = client.status().replicas[0].restarts
    at_third_chunk(monkeypatch, rank_process(rig, 0, rank).kill)
    assert client.sync_weights(rig.models[1], transport="ipc", **OPTIONS) == 1
    assert client.status().replicas[0].restarts == restarts + 1
    assert_all_serve(rig, 1)
    cases.wait_until_whole(client)
    assert_all_serve(rig, 1)


@pytest.mark.slow
def test_a_lone_engine_that_loses_a_rank_fails_the_sync_and_exits(
    connect, shared, request, monkeypatch
):
    rig, client = connect(ONE_ENGINE, "t")
    request.addfinalizer(shared[ONE_ENGINE].close)
    at_third_chunk(monkeypatch, rig.server.children()[0].kill)
    with pytest.raises(SamplerError) as raised:
        client.sync_weights(rig.models[1], **OPTIONS)
    assert raised.value.code.name in ("UNAVAILABLE", "INTERNAL")
    assert rig.server.process.wait(60) == 1
