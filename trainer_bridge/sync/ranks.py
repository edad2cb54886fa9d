"""Lets every rank of a sharded trainer take part in a sync that only rank 0 sends."""

import json
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import grpc
import torch.distributed as dist

from sampler_protos.errors import SamplerError
from trainer_bridge.owner import Owner
from trainer_bridge.sync.options import Settings
from trainer_bridge.sync.sources import Entry

_REPORT_SECONDS = 15
"""How long rank 0 may take, after the sync's timeout, to roll back and tell the other ranks."""

_barriers_passed = 0


def sync_sharded(
    entries: Iterator[Entry],
    send: Callable[[Iterator[Entry]], int],
    settings: Settings,
    owner: Owner,
) -> int:
    """Runs `send` on rank 0. All ranks return or raise as it does, and take its owner id.

    The sampler may keep rank 0 waiting before the first tensor and after the last. The other
    ranks spend that time in the store, since a collective that times out breaks the process group.
    """
    store = _barrier(min(settings.lease, settings.seconds))
    if dist.get_rank() == 0:
        return _lead(store, entries, send, owner)
    deadline = time.monotonic() + settings.seconds + _REPORT_SECONDS
    if _read(store, "gather", deadline):
        _gather_the_rest(entries)
    outcome = _read(store, "outcome", deadline)
    if "code" in outcome:
        raise SamplerError(grpc.StatusCode[outcome["code"]], outcome["message"])
    owner.id = outcome["owner"]
    return int(outcome["version"])


def _lead(
    store: Any, entries: Iterator[Entry], send: Callable[[Iterator[Entry]], int], owner: Owner
) -> int:
    gathering = False

    def announced() -> Iterator[Entry]:
        nonlocal gathering
        store.set("gather", json.dumps(gathering := True))
        for entry in entries:  # noqa: UP028 (`yield from` would close `entries` on a failure)
            yield entry

    try:
        version = send(announced())
    except Exception as error:
        known = error if isinstance(error, SamplerError) else None
        failure = known or SamplerError(grpc.StatusCode.INTERNAL, f"rank 0 failed: {error!r}")
        store.set("outcome", json.dumps({"code": failure.code.name, "message": failure.message}))
        store.set("gather", json.dumps(gathering))
        if gathering:  # The other ranks are waiting in the next collective.
            _gather_the_rest(entries)
        raise
    store.set("outcome", json.dumps({"version": version, "owner": owner.id}))
    return version


def _read(store: Any, key: str, deadline: float) -> Any:
    """Waits until `deadline`, and not for the process group's timeout as `get` alone would."""
    try:
        store.wait([key], timedelta(seconds=max(deadline - time.monotonic(), 1)))
        return json.loads(store.get(key))
    except RuntimeError as error:
        late = time.monotonic() >= deadline
        code = grpc.StatusCode.DEADLINE_EXCEEDED if late else grpc.StatusCode.UNAVAILABLE
        raise SamplerError(code, f"rank 0 did not report on the sync: {error}") from None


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
