"""Replicas and ranks on one card take weights by CUDA IPC and by one NCCL broadcast."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.checks import assert_same_bits, refused
from tests.fleet import cases
from tests.servers import Shared, serve
from tests.tiny import save_tiny, tiny_model
from tests.trainer_bridge.sync.cases import at_third_chunk, nccl_host, stalled_trainer
from trainer_bridge import SamplerClient, SamplerError

pytestmark = pytest.mark.gpu

FLAGS = "--device", "cuda:0,0", "--dtype", "bfloat16", "--kv-tokens", 16384, "--max-running", 8
FLAGS += "--max-step-tokens", 64, "--draft-tokens", 0
OPTIONS = {"bucket_bytes": 100_000, "lease": 60, "timeout": 120}
REPLICAS = pytest.param("replicas", marks=pytest.mark.xdist_group("sync-to-replicas"))
RANKS = pytest.param("ranks", marks=pytest.mark.xdist_group("sync-to-ranks"))


@contextmanager
def start(folder, *flags):
    """It notes what each of two models gives, once it has come over gRPC."""
    save_tiny(folder, "qwen3_moe")
    models, expected = [tiny_model("qwen3_moe", seed) for seed in (0, 1)], []
    with (
        serve(folder, *FLAGS, *flags, env=nccl_host("sampler")) as server,
        SamplerClient(server.address) as client,
    ):
        for model in models:
            client.sync_weights(model, transport="grpc")
            expected.append(probe(client))
        on_gpu = [copy.deepcopy(model).cuda() for model in models]
        yield SimpleNamespace(folder=folder, server=server, models=on_gpu, expected=expected)


def probe(client):
    """Enough groups to reach both replicas."""
    call = {"max_new_tokens": 4, "seed": 1, "routes": True, "timeout": 120}
    return cases.flat(client.generate(cases.prompts(40), **call))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with (
        Shared(lambda: start(tmp_path_factory.mktemp("fleet"), "--replicas", 2)) as replicas,
        Shared(lambda: start(tmp_path_factory.mktemp("ranks"), "--expert-parallel", 2)) as ranks,
    ):
        yield {"replicas": replicas, "ranks": ranks}


@pytest.fixture
def rig(request, shared, monkeypatch):
    """Whole, and on model 0."""
    for name, value in nccl_host("trainer").items():
        monkeypatch.setenv(name, value)
    rig = shared[request.param].get()
    with SamplerClient(rig.server.address) as rig.client:
        cases.wait_until_whole(rig.client)
        rig.client.sync_weights(rig.models[0], transport="grpc")
        yield rig
    rig.server.print_log()


@pytest.mark.parametrize("transport", ["ipc", "nccl"])
@pytest.mark.parametrize("rig", [REPLICAS, RANKS], indirect=True)
def test_a_sync_gives_the_bits_of_grpc_also_after_a_killed_trainer(rig, transport):
    for index, staging in (1, "auto"), (0, "in_place"), (1, "gpu"):
        rig.client.sync_weights(rig.models[index], transport=transport, staging=staging, **OPTIONS)
        assert_same_bits(probe(rig.client), rig.expected[index])
    address, env = rig.server.address, nccl_host("victim")
    with stalled_trainer(address, rig.folder, "cuda", env, transport=transport) as trainer:
        trainer.kill()
    assert_same_bits(probe(rig.client), rig.expected[1])
    rig.client.sync_weights(rig.models[0], transport=transport, **OPTIONS)
    assert_same_bits(probe(rig.client), rig.expected[0])


@pytest.mark.parametrize("rig", [REPLICAS], indirect=True)
def test_one_replica_reads_by_ipc_what_the_other_gets_by_nccl(rig, monkeypatch):
    monkeypatch.setattr("sampler_protos.transfer.nccl.host_id", lambda: "sampler-replica-0")
    rig.client.sync_weights(rig.models[1], transport="nccl", **OPTIONS)
    assert_same_bits(probe(rig.client), rig.expected[1])


@pytest.mark.parametrize("rig", [REPLICAS], indirect=True)
def test_a_killed_replica_fails_a_broadcast_and_drops_out_of_ipc(rig, monkeypatch):
    with monkeypatch.context() as patch, refused("ABORTED", "NCCL failed"):
        at_third_chunk(patch, cases.replica_process(rig.server, 1).kill)
        rig.client.sync_weights(rig.models[1], transport="nccl", **OPTIONS)
    assert_same_bits(probe(rig.client), rig.expected[0])
    cases.wait_until_whole(rig.client)
    rig.client.sync_weights(rig.models[0], transport="nccl", **OPTIONS)

    at_third_chunk(monkeypatch, cases.replica_process(rig.server, 0).kill)
    rig.client.sync_weights(rig.models[1], transport="ipc", **OPTIONS)
    assert_same_bits(probe(rig.client), rig.expected[1])
    assert [replica.restarts for replica in rig.client.status().replicas] == [1, 1]


@pytest.mark.parametrize("rig", [RANKS], indirect=True)
def test_a_killed_rank_fails_a_broadcast_and_ends_the_server(rig, shared, request, monkeypatch):
    request.addfinalizer(shared["ranks"].close)
    [rank] = [each for each in rig.server.children() if "-m" in each.cmdline()]
    at_third_chunk(monkeypatch, rank.kill)
    with pytest.raises(SamplerError):
        rig.client.sync_weights(rig.models[1], transport="nccl", **OPTIONS)
    assert rig.server.process.wait(60) == 1
