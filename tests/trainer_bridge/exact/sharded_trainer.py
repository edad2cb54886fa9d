"""One FSDP2 rank: DEVICE RANKS STORE_FILE RANK. Exits with 0 if sharding changes nothing."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.tiny import tiny_model
from tests.trainer_bridge.exact.cases import VARIED, differentiate, exact, random_batch
from trainer_bridge import make_exact


def shard(model, *more):
    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    # As accelerate sets it: outputs are narrowed too.
    policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.bfloat16)
    for module in (*more, *model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def compare(device, family, options):
    plain, sharded = (tiny_model(family).to(device).train() for _ in range(2))
    batch = random_batch(plain, "packed", [(1, 1), (20, 50), (40, 60)])
    with make_exact(plain, **options):
        expected, gradients = differentiate(plain, batch, exact)

    sharded.gradient_checkpointing_enable()
    shard(sharded, *([] if sharded.config.tie_word_embeddings else [sharded.lm_head]))
    with make_exact(sharded, **options):
        for _ in range(2):
            logprobs, shards = differentiate(sharded, batch, exact)
            assert torch.equal(logprobs, expected)
            for name, gradient in gradients.items():
                assert (shards[name].full_tensor() - gradient).norm() < 0.02 * gradient.norm(), name


def check_refusals(device, options):
    apart, late = (tiny_model("qwen2_moe").to(device) for _ in range(2))
    batch = random_batch(apart)
    shard(apart, apart.model.layers[0].mlp.experts)
    with make_exact(apart, **options), pytest.raises(ValueError, match="narrowing the gates"):
        exact(apart, batch)

    with make_exact(late, **options), pytest.raises(ValueError, match="after fully_shard"):
        shard(late)
        exact(late, batch)


if __name__ == "__main__":
    device, ranks, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[4])
    store = dist.FileStore(sys.argv[3], ranks)
    dist.init_process_group({"cpu": "gloo", "cuda": "nccl"}[device], None, None, ranks, rank, store)
    options = {"dtype": torch.bfloat16, "backend": "torch" if device == "cpu" else "triton"}
    for family in ("granitemoe", "qwen2_moe", *VARIED) if device == "cpu" else ("qwen2_moe",):
        compare(device, family, options)
    check_refusals(device, options)
    dist.barrier()
    dist.destroy_process_group()
    print("same bits")
