"""One of two FSDP2 ranks: ADDRESS STORE_FILE RANK. Prints one line for each thing it tries."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.tiny import tiny_model
from tests.trainer_bridge.sync.cases import FAMILY, WEIGHT, probe
from trainer_bridge import SamplerClient, SamplerError


def with_adapter(model, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    targets = {
        "target_modules": ["q_proj", "o_proj"],
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    }
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, **{**targets, **options})).eval()
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.1)
    return model


def with_dora(model):
    return with_adapter(model, use_dora=True, target_parameters=None)


def shard(model):
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def attempt(client, source, **options):
    try:
        version = client.sync_weights(source, bucket_bytes=4096, **options)
        print(f"> {version} {probe(client).logprobs.tolist() if dist.get_rank() == 0 else ''}")
    except SamplerError as error:
        print(f"> {error}")
    sys.stdout.flush()


if __name__ == "__main__":
    address, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    model = shard(tiny_model(FAMILY, seed=1))  # 211 embedding rows do not split evenly.
    with torch.no_grad():  # Leaves the root's parameters gathered, and in bf16.
        model(torch.tensor([[1, 2, 3]]))
    with SamplerClient(address) as client:
        if rank == 0:
            attempt(client, model, lease=0.3)
        dist.barrier()
        attempt(client, {name: w for name, w in model.state_dict().items() if name != WEIGHT})
        attempt(client, model)
        attempt(client, shard(with_adapter(tiny_model(FAMILY, seed=1))))
        attempt(client, shard(with_dora(tiny_model(FAMILY, seed=1))))
    dist.barrier()
    dist.destroy_process_group()
