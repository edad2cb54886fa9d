"""A trainer that updates weights as SGLang's clients do.

As a process it takes URL FOLDER BACKEND VERSION and when to wait for a line of input:
"between" two calls, or "within" one.
"""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed import distributed_c10d

from tests.gateway.cases import Http, accepted, finish
from tests.servers import free_port


class Trainer:
    def __init__(self, http, backend="gloo", name="trainer-pp_0"):
        self.http, self.name, self.device = http, name, "cuda" if backend == "nccl" else "cpu"
        port, timeout = int(free_port()), timedelta(seconds=120)
        fields = {"master_address": "127.0.0.1", "master_port": port, "backend": backend}
        fields |= {"rank_offset": 1, "world_size": 2, "group_name": name}
        joining = http.start("/init_weights_update_group", fields)
        store, _, _ = next(dist.rendezvous(f"tcp://127.0.0.1:{port}", 0, 2, timeout=timeout))
        self.group, _ = distributed_c10d._new_process_group_helper(
            2, 0, [], backend, dist.PrefixStore(name, store), group_name=name, timeout=timeout
        )
        distributed_c10d._world.pg_group_ranks[self.group] = {0: 0, 1: 1}
        accepted(finish(joining))

    def send(self, pairs, after_first=lambda: None, **fields):
        """Returns the call's reply."""
        fields |= {
            "names": [name for name, _ in pairs],
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for _, tensor in pairs],
            "shapes": [tensor.shape for _, tensor in pairs],
            "group_name": self.name,
        }
        call = self.http.start("/update_weights_from_distributed", fields)
        for index, (_, tensor) in enumerate(pairs):
            self.group.broadcast(tensor.to(self.device), 0).wait()
            if index == 0:
                after_first()
        return finish(call)

    def close(self):
        leaving = self.http.start("/destroy_weights_update_group", {"group_name": self.name})
        dist.destroy_process_group(self.group)
        accepted(finish(leaving))


def buckets(folder, count=4):
    """The checkpoint's tensors, with each expert apart, as such trainers send them."""
    pairs = list(load_file(Path(folder) / "model.safetensors").items())
    return [pairs[start::count] for start in range(count)]


def stall():
    print("halfway", flush=True)
    input()


def main(url, folder, backend, version, moment):
    if backend == "nccl":
        torch.cuda.set_device(0)
    trainer = Trainer(Http(url), backend)
    trainer.http.post("/pause_generation")
    trainer.http.get("/flush_cache")
    for index, bucket in enumerate(buckets(folder)):
        if (index, moment) == (2, "between"):
            stall()
        within = stall if (index, moment) == (2, "within") else lambda: None
        accepted(trainer.send(bucket, within, weight_version=version, flush_cache=False))
    trainer.http.post("/continue_generation")
    trainer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
