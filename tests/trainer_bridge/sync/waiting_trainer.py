"""One of two ranks in a group that soon times out: ADDRESS STORE_FILE RANK. Prints each result."""

import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from tests.servers import wait_until
from tests.tiny import tiny_model
from tests.trainer_bridge.sync.cases import FAMILY, PROMPT
from tests.trainer_bridge.sync.sharded_trainer import shard
from trainer_bridge import SamplerClient, SamplerError, sync_every

GROUP_TIMEOUT = 1.0


def attempt(call, *arguments, **options):
    try:
        print(">", call(*arguments, **options), flush=True)
    except SamplerError as error:
        print(">", error, flush=True)


def hold_the_sampler(client):
    """Keeps rollouts running until `abort`."""
    stream = client.stream([PROMPT], n=256, max_new_tokens=1800, ignore_eos=True)
    wait_until(lambda: client.status().running)
    return stream


if __name__ == "__main__":
    address, path, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    store = dist.FileStore(path, 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model = shard(tiny_model(FAMILY, seed=1))
    old = FullyShardedDataParallel(tiny_model(FAMILY), device_id=torch.device("cpu"))
    model.state_dict()["lm_head.weight"].full_tensor()  # The first is slow.
    with SamplerClient(address) as client:
        dist.barrier()
        # Only now, since the ranks start at different speeds.
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=GROUP_TIMEOUT))
        store.set_timeout(timedelta(seconds=GROUP_TIMEOUT))

        # These stagings wait for the rollouts before the first tensor, and after the last.
        for staging in "kv_pool", "host":
            if rank == 0:
                stream = hold_the_sampler(client)
                threading.Timer(1.6 * GROUP_TIMEOUT, client.abort).start()
            attempt(client.sync_weights, model, staging=staging)
        attempt(client.synced_last)

        if rank == 0:
            stream = hold_the_sampler(client)
        attempt(client.sync_weights, model, staging="kv_pool", timeout=0.5)
        model.config.rms_norm_eps = 0.5
        attempt(client.sync_weights, model)

        optimizer = torch.optim.SGD(old.parameters())
        attempt(sync_every, 1, client=client, model=old, optimizer=optimizer)
        attempt(client.sync_weights, torch.compile(old, backend="eager"))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60))
    dist.barrier()
    dist.destroy_process_group()
