"""Moves between ranks with little or no room to spare. Threads stand in for the processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sampler.model.checkpoint import Checkpoint
from sampler.model.random_weights import randomize
from sampler.model.shard import Shard
from sampler.model.weights import allocate_weights
from sampler_kernels.formats import format_named
from tests.tiny import tiny_model

CPU = torch.device("cpu")


def thread_groups(size):
    barrier, sent = threading.Barrier(size, timeout=60), {}

    def group(rank):
        def broadcast(tensor, source):
            sent[rank] = tensor.clone()
            barrier.wait()
            tensor.copy_(sent[source])
            barrier.wait()

        return SimpleNamespace(
            rank=rank, size=size, device=CPU, broadcast=broadcast, agree=lambda action: action()
        )

    return [group(rank) for rank in range(size)]


@pytest.mark.parametrize("room", [3, 4, 12])
def test_every_expert_arrives_in_the_slot_that_routing_names(room):
    rng = np.random.default_rng(room)
    plans = [rng.permutation(np.arange(4).repeat(room))[None, :12] for _ in range(30)]

    def rank(group):
        shard, stack = Shard(group, plans[0], room), torch.full((room, 1), -1.0)
        for expert, slot in shard.held(0, range(12)):
            stack[slot] = expert
        seen = []
        for plan in plans[1:]:
            shard.move(plan, [[stack]])
            seen.append([stack[slot].item() for slot in shard.local_ids[0] if slot >= 0])
        return seen

    with ThreadPoolExecutor(4) as pool:
        for index, seen in enumerate(pool.map(rank, thread_groups(4))):
            assert seen == [np.flatnonzero(plan[0] == index).tolist() for plan in plans[1:]]


@pytest.mark.parametrize("expert_dtype", ["auto", "bf12"])
def test_a_rank_holds_only_its_share_of_the_same_random_model(expert_dtype, tmp_path):
    tiny_model("qwen3_moe").config.save_pretrained(tmp_path)
    spec = Checkpoint(str(tmp_path)).spec
    plan = np.array([[1, 0, 0, 0, 0, 0, 0, 1], [0, 1, 1, 0, 1, 1, 1, 0]])
    shard = Shard(thread_groups(2)[1], plan, None)
    stored_as = format_named(expert_dtype)
    whole, own = (allocate_weights(spec, CPU, torch.float32, s, stored_as) for s in (None, shard))
    randomize(whole, spec)
    randomize(own, spec, shard)
    assert torch.equal(own.head, whole.head)
    for ranks, stacks, parts in zip(plan, whole.expert_stacks(), own.expert_stacks(), strict=True):
        for stack, part in zip(stacks, parts, strict=True):
            assert torch.equal(part, stack[ranks == 1])
