"""One of two FSDP2 ranks: ADDRESS STORE_FILE RANK."""

import sys

import torch.distributed as dist

from tests.adapters.cases import OTHER_BASE
from tests.checks import refused
from tests.lora import adapted
from tests.tiny import tiny_model
from tests.trainer_bridge.sync.sharded_trainer import shard
from trainer_bridge import SamplerClient

if __name__ == "__main__":
    address, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    base = tiny_model("qwen3_moe", max_position_embeddings=32768)
    with SamplerClient(address) as client:
        client.sync_weights(shard(tiny_model("qwen3_moe", max_position_embeddings=32768)))
        with refused("INVALID_ARGUMENT", OTHER_BASE):
            client.sync_adapter("first", shard(adapted(adapted(base).merge_and_unload())))
        model = shard(adapted(base, 2, experts=True, r=8, use_rslora=True))
        version = client.sync_adapter("first", model)
        print(f"version {version}, ours: {client.synced_last(adapter='first')}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
