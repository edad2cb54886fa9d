"""Lets every rank of a sharded trainer take part in a sync that only rank 0 sends."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import torch.distributed as dist

from sampler_protos.errors import SamplerError
from trainer_bridge.sync.sources import Entry

_barriers_passed = 0


def sync_sharded(entries: Iterator[Entry], send: Callable[[], int], timeout: float) -> int:
    """Runs `send`, which consumes `entries`, on rank 0. All ranks return or raise as it does."""
    # Use the store, not a collective: a collective that times out breaks the process group.
    store = _barrier(timeout)
    if dist.get_rank() != 0:
        _gather_the_rest(entries)
        code, outcome = json.loads(store.get("outcome"))
        if code != "OK":
            raise SamplerError(grpc.StatusCode[code], outcome)
        return int(outcome)
    try:
        version = send()
    except Exception as error:
        known = error if isinstance(error, SamplerError) else None
        failure = known or SamplerError(grpc.StatusCode.INTERNAL, f"rank 0 failed: {error!r}")
        store.set("outcome", json.dumps([failure.code.name, failure.message]))
        _gather_the_rest(entries)  # The other ranks are waiting in the next collective.
        raise
    store.set("outcome", json.dumps(["OK", version]))
    return version


def _gather_the_rest(entries: Iterator[Entry]) -> None:
    for entry in entries:
        entry.load()


def _barrier(timeout: float) -> Any:
    """Waits for every rank, and returns a store that only this sync uses."""
    global _barriers_passed
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore(f"moe-sampler/sync/{_barriers_passed}", c10d._get_default_store())
    deadline, ranks = time.monotonic() + timeout, dist.get_world_size()
    present = store.add("present", 1)
    while present < ranks:
        if time.monotonic() > deadline:
            if store.add("present", -1) == ranks - 1:  # The last rank has just come after all.
                store.add("present", 1)
                break
            raise SamplerError(
                grpc.StatusCode.DEADLINE_EXCEEDED,
                f"the weights are sharded, so every rank must call sync_weights, but only "
                f"{present} of {ranks} did within {timeout:g} s",
            )
        time.sleep(0.001)
        present = store.add("present", 0)
    _barriers_passed += 1
    return store
