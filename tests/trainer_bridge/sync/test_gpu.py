"""CUDA IPC, NCCL, CUDA graphs and sleep, on one card."""

import copy
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import pytest
import torch
import torch.distributed as dist

from sampler_protos.transfer import ipc, nccl
from tests.checks import refused
from tests.gpu import assert_nothing_leaks
from tests.servers import Shared, serve
from tests.trainer_bridge.sync.cases import (
    ROUTER,
    WEIGHT,
    assert_identical,
    failing_halfway,
    finish,
    nccl_host,
    probe,
    running_rollout,
    stalled_sync,
    stalled_trainer,
)
from trainer_bridge import SamplerClient

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("weight-sync")]

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@dataclass
class Rig:
    server: object
    client: SamplerClient
    start_up: object
    a: object
    b: object
    on_a: object
    on_b: object


@contextmanager
def rig(folder, a, b, *flags, env):
    flags = "--device", "cuda", "--dtype", "bfloat16", "--kv-tokens", 4096, *flags
    with (
        serve(folder, *flags, "--max-running", 8, "--max-step-tokens", 256, env=env) as server,
        SamplerClient(server.address) as client,
    ):
        results = [probe(client)]
        for weights in a, b:
            client.sync_weights(weights.model)
            results.append(probe(client))
        models = [copy.deepcopy(weights.model).cuda() for weights in (a, b)]
        yield Rig(server, client, results[0], *models, *results[1:])


@pytest.fixture(scope="module")
def shared(a, saved_b):
    with Shared(lambda: rig(a.folder, a, saved_b, env=nccl_host("sampler"))) as shared:
        yield shared


@pytest.fixture
def graphs(shared):
    return shared.get()


@pytest.fixture(scope="module")
def eager(a, saved_b):
    with rig(saved_b.folder, a, saved_b, "--no-cuda-graphs", env=EXPANDABLE) as made:
        yield made


@pytest.fixture
def gpu(graphs, monkeypatch):
    for name, value in nccl_host("trainer").items():
        monkeypatch.setenv(name, value)
    graphs.client.wake()
    graphs.client.sync_weights(graphs.a, transport="grpc", mode="abort", timeout=60)
    return graphs


def test_synced_weights_equal_a_fresh_servers_with_graphs_on_and_off(graphs, eager):
    assert (graphs.on_a.logprobs != graphs.on_b.logprobs).all()
    for synced in graphs, eager:
        assert_identical(synced.on_a, graphs.start_up)
        assert_identical(synced.on_b, eager.start_up)


@pytest.mark.parametrize("name", ["graphs", "eager"])
@pytest.mark.parametrize("staging", ["auto", "gpu", "host", "in_place"])
def test_ipc_is_chosen_and_a_a_b_a_is_exact(request, name, staging):
    gpu = request.getfixturevalue(name)
    for model, expected in (
        (gpu.a, gpu.on_a),
        (gpu.a, gpu.on_a),
        (gpu.b, gpu.on_b),
        (gpu.a, gpu.on_a),
    ):
        gpu.client.sync_weights(model, staging=staging, bucket_bytes=40_000)
        assert_identical(probe(gpu.client), expected)
    report = gpu.client.last_sync
    assert (report.transport, report.staging) == ("ipc", staging.replace("auto", "kv_pool"))


@pytest.mark.parametrize("transport", ["ipc", "nccl"])
def test_the_source_may_be_overwritten_at_once(gpu, transport):
    def source():
        memory = torch.empty(50_000, device="cuda")
        for name, weight in gpu.b.state_dict().items():
            yield name, memory[: weight.numel()].view(weight.shape).copy_(weight)
            memory.fill_(torch.nan)

    gpu.client.sync_weights(source(), transport=transport, bucket_bytes=8192, lease=20)
    assert gpu.client.last_sync.transport == transport
    assert_identical(probe(gpu.client), gpu.on_b)


@pytest.mark.parametrize("transport", ["ipc", "nccl"])
def test_a_rejected_bucket_raises_with_its_reason(gpu, transport):
    options = {"transport": transport, "bucket_bytes": 16384, "lease": 20}
    with refused("INVALID_ARGUMENT", WEIGHT):
        state = {**gpu.b.state_dict(), WEIGHT: torch.zeros(3, device="cuda")}
        gpu.client.sync_weights(iter(state.items()), **options)
    assert_identical(probe(gpu.client), gpu.on_a)
    gpu.client.sync_weights(gpu.b, **options)
    assert_identical(probe(gpu.client), gpu.on_b)


@pytest.mark.parametrize("transport", ["ipc", "nccl"])
def test_a_killed_trainer_leaves_the_sampler_serving(gpu, saved_b, transport):
    address, env = gpu.server.address, nccl_host("victim")
    with stalled_trainer(address, saved_b.folder, "cuda", env, transport=transport) as trainer:
        trainer.kill()
    assert_identical(probe(gpu.client), gpu.on_a)
    gpu.client.sync_weights(gpu.b, transport=transport, lease=20)
    assert_identical(probe(gpu.client), gpu.on_b)


@pytest.mark.parametrize(
    ("name", "value"), [(WEIGHT, torch.nan), (ROUTER, -torch.inf), (WEIGHT, torch.finfo().max)]
)
@pytest.mark.parametrize(
    ("transport", "staging"), [("grpc", "in_place"), ("grpc", "host"), ("ipc", "kv_pool")]
)
def test_a_value_that_is_not_finite_is_named(gpu, name, value, transport, staging):
    state = gpu.b.state_dict()
    state[name] = state[name].clone()
    state[name][7, 5] = value
    with refused("INVALID_ARGUMENT", f"{name} holds NaN or infinity"):
        gpu.client.sync_weights(state, transport=transport, staging=staging, bucket_bytes=40_000)
    assert_identical(probe(gpu.client), gpu.on_a)


def test_an_nccl_receive_that_is_never_answered_ends_with_the_lease(gpu, monkeypatch):
    gpu.client.sync_weights(gpu.a, transport="nccl", lease=20)
    with monkeypatch.context() as patch, refused("ABORTED", "did not answer within 1 s"):
        patch.setattr("sampler_protos.transfer.nccl.Communicator.broadcast", lambda *_: None)
        gpu.client.sync_weights(gpu.b, transport="nccl", lease=1)
    assert_identical(probe(gpu.client), gpu.on_a)
    gpu.client.sync_weights(gpu.b, transport="nccl", lease=20)
    assert_identical(probe(gpu.client), gpu.on_b)


def test_asking_for_nccl_on_one_card_names_a_transport_that_works(gpu, monkeypatch):
    monkeypatch.setenv("NCCL_HOSTID", "sampler")
    with refused("INVALID_ARGUMENT", "share one GPU; use 'ipc'"):
        gpu.client.sync_weights(gpu.b, transport="nccl")


@pytest.mark.parametrize("lazy", [False, True])
def test_a_handle_that_cannot_be_opened_falls_back_with_a_warning(gpu, monkeypatch, lazy):
    @contextmanager
    def unusable(size, device):
        yield torch.empty(size, dtype=torch.uint8, device=device), bytes(64)

    monkeypatch.setattr(ipc, "export_bucket", unusable)
    with SamplerClient(gpu.server.address) as client:
        with refused("ABORTED", "cuIpcOpenMemHandle_v2 failed"):
            client.sync_weights(gpu.b, transport="ipc")
        with pytest.warns(UserWarning, match="syncing over gRPC"):
            client.sync_weights(gpu.b.named_parameters() if lazy else gpu.b)
        assert client.last_sync.transport == "grpc"
    assert_identical(probe(gpu.client), gpu.on_b)


def test_fsdp2_with_cpu_offload_syncs_in_a_group_that_has_only_nccl(gpu):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    gpu.client.sync_weights(gpu.a)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cuda", (1,))
        model = fully_shard(copy.deepcopy(gpu.b), mesh=mesh, offload_policy=CPUOffloadPolicy())
        assert all(weight.is_cpu for weight in model.parameters())
        gpu.client.sync_weights(model)
    finally:
        dist.destroy_process_group()
    assert gpu.client.last_sync.transport == "ipc"
    assert_identical(probe(gpu.client), gpu.on_b)


def test_the_version_of_nccl_is_the_one_that_torch_uses():
    assert nccl.version().split(".")[:2] == [str(part) for part in torch.cuda.nccl.version()[:2]]


def test_ipc_works_with_expandable_segments_on_both_sides(eager, saved_b):
    eager.client.sync_weights(eager.a)
    address = eager.server.address
    with stalled_trainer(address, saved_b.folder, "cuda", EXPANDABLE, transport="ipc") as trainer:
        output = finish(trainer)
    assert output.strip() == str(eager.client.status().weight_version)
    assert_identical(probe(eager.client), eager.on_b)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_the_trainers_device_order_does_not_matter(gpu, saved_b, device):
    env = {"CUDA_VISIBLE_DEVICES": "1,0", **nccl_host("reversed")}
    with stalled_trainer(gpu.server.address, saved_b.folder, device, env) as trainer:
        finish(trainer)
    assert_identical(probe(gpu.client), gpu.on_b)


def test_delta_mode_is_lossless_between_gpus(gpu):
    model = copy.deepcopy(gpu.b)
    for weight in model.parameters():
        weight.data[torch.rand_like(weight) < 0.02] = 0
    gpu.client.sync_weights(model, delta=True)
    gpu.client.sync_weights(gpu.b, delta=True)
    assert gpu.client.last_sync.sent_bytes < gpu.client.last_sync.weight_bytes / 10
    assert_identical(probe(gpu.client), gpu.on_b)


def test_an_in_flight_rollout_survives_an_update_staged_in_its_kv_pool(gpu):
    with running_rollout(gpu.client, 1850) as running:
        gpu.client.sync_weights(gpu.a, mode="in_flight")
        rollout = running.result()
    assert (gpu.client.last_sync.staging, len(set(rollout.versions))) == ("kv_pool", 2)
    assert_identical(rollout, probe(gpu.client, max_new_tokens=1850))


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("sync_while_asleep", [False, True])
def test_sleep_and_wake_bring_back_working_graphs(gpu, deep, sync_while_asleep):
    gpu.client.sleep(deep=deep)
    if sync_while_asleep:
        gpu.client.sync_weights(gpu.b)
    gpu.client.wake()
    if not sync_while_asleep:
        if not deep:
            assert_identical(probe(gpu.client), gpu.on_a)
        gpu.client.sync_weights(gpu.b)
    assert_identical(probe(gpu.client), gpu.on_b)


@pytest.mark.gpu_alone
def test_memory_is_flat_over_200_syncs(gpu):
    processes = psutil.Process(), psutil.Process(gpu.server.process.pid)

    def sync(count):
        for index in range(count):
            options = {"staging": ["auto", "gpu", "host"][index % 3], "bucket_bytes": 100_000}
            if index % 5 == 4:
                with pytest.raises(OSError):
                    gpu.client.sync_weights(failing_halfway(gpu.a), **options)
            else:
                gpu.client.sync_weights(gpu.b, **options)

    # One leaked bucket or stage per sync would be 400 MiB on the GPU, or 20 on the host.
    assert_nothing_leaks(processes, sync, warm_up=30, count=200)
    assert_identical(probe(gpu.client), gpu.on_b)


def test_a_killed_sampler_fails_the_trainers_nccl_call(gpu, shared, request):
    request.addfinalizer(shared.close)
    with stalled_sync(gpu.client, gpu.b, transport="nccl", lease=20) as sync:
        gpu.server.process.kill()
        gpu.server.process.wait()
    with refused("UNAVAILABLE"):
        sync.result(30)
    assert torch.ones(4, device="cuda").sum().item() == 4
