"""One of two ranks: FOLDER ADDRESS OUT PORT RANK. A foreign sync precedes rank 1's generation."""

import sys

import torch.distributed as dist

from tests.checks import refused
from tests.trainer_bridge.trl.cases import join_two_ranks, new_trainer
from trainer_bridge import SamplerClient


class Overtaken(SamplerClient):
    def generate(self, *args, **kwargs):
        if rank == "0":
            groups = super().generate(*args, **kwargs)
            dist.barrier()
            return groups
        dist.barrier()
        with SamplerClient(address) as other:
            other.sync_weights(trainer.model, version=0)
        return super().generate(*args, **kwargs)


if __name__ == "__main__":
    folder, address, out, port, rank = sys.argv[1:]
    join_two_ranks(port, rank)
    with Overtaken(address) as client:
        trainer = new_trainer(folder, address, out, {"sampler": client})
        with refused("FAILED_PRECONDITION", "another client synced"):
            trainer.train()
    dist.destroy_process_group()
