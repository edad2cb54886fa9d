"""Delta mode into packed experts gives the bits of a full sync, in every format."""

from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from sampler_kernels.formats import EXPERT_FORMATS, format_named
from sampler_protos.channels import Endpoint, open_channel
from sampler_protos.v1.weights_pb2_grpc import WeightsStub
from tests.checks import refused
from tests.fleet.cases import replica_process, wait_until_whole
from tests.parallel.cases import move
from tests.servers import serve, wait_until
from tests.tiny import save_tiny, sizes_for
from tests.trainer_bridge.sync.cases import PROMPT
from tests.trainer_bridge.sync.test_wire import transaction
from trainer_bridge import SamplerClient

LOSSY = [name for name in EXPERT_FORMATS if not format_named(name).lossless]
DELTA = {"delta": True, "bucket_bytes": 10_000}  # Chunks end inside experts and inside their rows.


@contextmanager
def serving(folder, family, expert_dtype, *flags, dtype="bfloat16"):
    """Also gives the checkpoint's tensors, as float32 master weights."""
    save_tiny(folder, family, **sizes_for(expert_dtype))
    state = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    flags += "--dtype", dtype, "--expert-dtype", expert_dtype, "--kv-tokens", 1024
    with serve(folder, *flags) as server, SamplerClient(server.address) as client:
        yield server, client, state


def scored(client):
    return client.score([PROMPT])[0].logprobs.tobytes()


def train(state):
    """Changes 2% of the weights, some by enough to change their row's scale."""
    for weight in state.values():
        weight[torch.rand(weight.shape) < 0.02] *= -1.3


def assert_deltas_equal_a_full_sync(client, state, staging="auto"):
    """The client must have synced `state` in delta mode."""
    for _ in range(2):
        before = scored(client)
        train(state)
        client.sync_weights(state, staging=staging, **DELTA)
        assert client.last_sync.delta
        assert client.last_sync.sent_bytes < client.last_sync.weight_bytes / 5
    after = scored(client)
    client.sync_weights(state)
    assert scored(client) == after != before


@pytest.mark.parametrize("expert_dtype", LOSSY)
@pytest.mark.parametrize(
    ("family", "dtype", "staging"),
    [
        ("gpt_oss", "bfloat16", "in_place"),  # Stacked, transposed and interleaved.
        pytest.param("qwen3_moe", "bfloat16", "host", marks=pytest.mark.slow),  # One per expert.
        pytest.param("granitemoe", "float16", "in_place", marks=pytest.mark.slow),
        pytest.param("llama4_text", "float32", "host", marks=pytest.mark.slow),
    ],
)
def test_a_delta_gives_the_bits_of_a_full_sync(tmp_path, family, dtype, staging, expert_dtype):
    with serving(tmp_path, family, expert_dtype, dtype=dtype) as (_, client, state):
        loaded, originals = scored(client), {name: each.clone() for name, each in state.items()}
        client.sync_weights(state, **DELTA)
        assert scored(client) == loaded
        assert all(torch.equal(state[name], originals[name]) for name in state)
        assert_deltas_equal_a_full_sync(client, state, staging)


@pytest.mark.parametrize("expert_dtype", ["auto", pytest.param(LOSSY[0], marks=pytest.mark.slow)])
def test_a_delta_passes_over_tensors_that_the_sampler_ignores(tmp_path, expert_dtype):
    with serving(tmp_path, "glm4_moe", expert_dtype) as (_, client, state):
        # Layer 3 stands for the checkpoint's multi-token prediction layer.
        last = {name: each for name, each in state.items() if ".layers.2." in name}
        state |= {name.replace(".2.", ".3.", 1): each.clone() for name, each in last.items()}
        client.sync_weights(state, **DELTA)
        assert_deltas_equal_a_full_sync(client, state)


@pytest.mark.slow
@pytest.mark.parametrize("expert_dtype", LOSSY)
def test_bad_experts_are_named_and_a_client_that_does_not_round_has_no_base(tmp_path, expert_dtype):
    name = "model.layers.1.mlp.experts.3.down_proj.weight"
    with serving(tmp_path, "qwen3_moe", expert_dtype, dtype="float32") as (server, client, state):
        loaded, weight = scored(client), state[name]
        for bad, cause in [
            (weight.where(weight != weight.max(), torch.inf), "holds NaN or infinity"),
            (weight.where(weight != weight.max(), torch.nan), "holds NaN or infinity"),
            (weight[:, :7], "has shape"),
            (weight[:0], "has shape"),
            (weight[0], "has shape"),
        ]:
            client.sync_weights(state, **DELTA)
            with refused("INVALID_ARGUMENT", f"{name} {cause}"):
                client.sync_weights(iter((state | {name: bad}).items()), **DELTA)

        with open_channel(Endpoint(address=server.address)) as channel:
            update = WeightsStub(channel).Update
            *_, last = update(iter(transaction(state)))
            first, *_ = update(iter(transaction(state, base_id=last.committed.weights_id)))
        assert not first.begun.has_base
        assert scored(client) == loaded


@pytest.mark.slow
@pytest.mark.parametrize("expert_dtype", LOSSY)
def test_a_delta_builds_on_packed_experts_that_have_moved(tmp_path, expert_dtype):
    flags = "--expert-parallel", 2
    with serving(tmp_path, "gpt_oss", expert_dtype, *flags) as (server, client, state):
        client.sync_weights(state, **DELTA)
        assert move(server, tmp_path, [[1, 0] * 3] * 2) == 0
        assert_deltas_equal_a_full_sync(client, state)


@pytest.mark.slow
@pytest.mark.parametrize("expert_dtype", LOSSY)
def test_a_delta_builds_on_packed_experts_that_a_replica_has_copied(tmp_path, expert_dtype):
    """Each replica checks each chunk against its checksum, so none can differ unnoticed."""
    with serving(tmp_path, "qwen3_moe", expert_dtype, "--replicas", 2) as (server, client, state):
        train(state)
        client.sync_weights(state, **DELTA)
        replica_process(server, 0).kill()
        wait_until(lambda: client.status().replicas[0].restarts)
        wait_until_whole(client)
        assert_deltas_equal_a_full_sync(client, state)


@pytest.mark.gpu
@pytest.mark.parametrize("expert_dtype", LOSSY)
def test_a_gpu_trainer_rounds_as_a_gpu_sampler_does(tmp_path, expert_dtype):
    flags = "--device", "cuda", "--no-cuda-graphs", "--max-step-tokens", 16
    with serving(tmp_path, "gpt_oss", expert_dtype, *flags) as (_, client, state):
        loaded, state = scored(client), {name: each.cuda() for name, each in state.items()}
        client.sync_weights(state, **DELTA)
        assert scored(client) == loaded
        assert_deltas_equal_a_full_sync(client, state)
