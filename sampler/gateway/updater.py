"""The process that takes weights from a folder or a process group, and syncs them to the server.

It is apart from the gateway because torch answers a dead peer by hanging or by ending the process,
and so does a mapped file that shrinks. If this process ends, the server rolls its sync back.

It answers each command of `updates.py` with a gRPC status name and a result or a message. It may
also send "ended" with a cause, at any time.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import distributed_c10d
from torch.distributed.rendezvous import rendezvous

from sampler.errors import InvalidRequestError
from sampler.gateway.folders import read_adapter, read_weights
from sampler.process import configure_logging, follow_parent, reply_channel
from sampler.serving.gateway import GatewaySettings
from sampler.serving.handlers import explain
from trainer_bridge import SamplerClient

_PATIENCE = timedelta(minutes=10)
"""For a trainer that is alive but silent."""
_LEAVING_SECONDS = 1.0
"""A trainer destroys its side of a group while its request to destroy ours is on the way."""

Pairs = list[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class _Group:
    ranks: dist.ProcessGroup
    device: torch.device
    store: Store


class Updater:
    def __init__(
        self,
        settings: GatewaySettings,
        commands: SimpleQueue[Any],
        reply: Callable[[object], object],
    ) -> None:
        self._settings, self._commands, self._reply = settings, commands, reply
        self._client = SamplerClient(f"unix:{settings.socket_path}", token=settings.access.token)
        self._root = Path(settings.options.weights_root or "")
        self._groups: dict[str, _Group] = {}

    def run(self) -> NoReturn:
        while True:
            self._answer(*self._commands.get())

    def load(self, folder: str, version: int | None) -> int:
        weights = read_weights(folder, self._root, self._settings.info.weights.computation)
        return self._client.sync_weights(weights, version=version)

    def load_adapter(self, name: str, folder: str) -> int:
        """In flight, as in vLLM: clients replace an adapter under load, with a short timeout."""
        adapter: Any = read_adapter(folder, self._root)
        return self._client.sync_adapter(name, adapter, mode="in_flight")

    def join(self, name: str, address: str, rank: int, size: int, backend: str) -> None:
        """Makes the same calls as the trainer, which SGLang's protocol leaves to torch."""
        device = self._device(backend)
        try:
            store, _, _ = next(rendezvous(f"tcp://{address}", rank, size, timeout=_PATIENCE))
            # torch has no public way to make a group that is not part of the default one.
            helper: Any = distributed_c10d._new_process_group_helper
            own_store = PrefixStore(name, store)
            ranks, _ = helper(size, rank, [], backend, own_store, name, timeout=_PATIENCE)
        except (RuntimeError, ValueError) as error:
            raise InvalidRequestError(f"cannot join the group at {address}: {error}") from None
        distributed_c10d._world.pg_group_ranks[ranks] = {each: each for each in range(size)}
        self._groups[name] = _Group(ranks, device, store)
        threading.Thread(target=self._watch, args=[name, store], daemon=True).start()

    def leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            dist.destroy_process_group(group.ranks)

    def receive(self, name: str, tensors: list[Any], version: int | None) -> int:
        """Runs a whole transaction, and so takes all commands up to its "commit"."""
        source, lease = self._transaction(name, tensors), _PATIENCE.total_seconds()
        try:
            return self._client.sync_weights(source, version=version, lease=lease)
        finally:
            torch.cuda.empty_cache()

    def _answer(self, command: str, *arguments: object) -> None:
        try:
            self._reply(["OK", getattr(self, command)(*arguments)])
        except Exception as error:
            code, message = explain(error)
            self._reply([code.name, message])

    def _transaction(self, name: str, tensors: list[Any]) -> Iterator[tuple[str, torch.Tensor]]:
        yield from self._broadcasts(name, tensors)
        self._reply(["OK", None])
        while (command := self._next_command())[0] != "commit":
            if command[0] == "receive":
                yield from self._broadcasts(command[1], command[2])
                self._reply(["OK", None])
            else:
                self._answer(*command)

    def _next_command(self) -> Any:
        try:
            return self._commands.get(timeout=_PATIENCE.total_seconds())
        except Empty:
            self._end(f"the trainer sent nothing for {_PATIENCE.total_seconds():g} s")

    def _broadcasts(self, name: str, tensors: list[Any]) -> Pairs:
        """All of a call's, before any is checked: the trainer reads no answer until it has sent."""
        if (group := self._groups.get(name)) is None:
            raise InvalidRequestError(f"there is no group {name!r}, only {sorted(self._groups)}")
        try:
            pairs = [
                (key, torch.empty(shape, dtype=getattr(torch, dtype), device=group.device))
                for key, dtype, shape in tensors
            ]
            for work in [group.ranks.broadcast(tensor, 0) for _, tensor in pairs]:
                work.wait()
            if group.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
        except (RuntimeError, TypeError) as error:  # The group is out of step for good.
            self._end(f"a broadcast failed: {error}")
        return pairs

    def _device(self, backend: str) -> torch.device:
        if backend == "gloo":
            return torch.device("cpu")
        if not (dist.is_nccl_available() and torch.cuda.is_available()):
            raise InvalidRequestError("the backend 'nccl' needs a GPU on this host; use 'gloo'")
        torch.cuda.set_device(int(self._settings.options.device.partition(":")[2] or 0))
        return torch.device("cuda", torch.cuda.current_device())

    def _watch(self, name: str, store: Store) -> None:
        """The trainer hosts the store, which shows its death at once, even between broadcasts."""

        def in_use() -> bool:
            group = self._groups.get(name)
            return group is not None and group.store is store

        with suppress(RuntimeError):
            while in_use():
                store.num_keys()
                time.sleep(0.2)
        time.sleep(_LEAVING_SECONDS)
        if in_use():
            self._end(f"the trainer of the group {name!r} has gone")

    def _end(self, cause: str) -> NoReturn:
        self._reply(["ended", cause[:2000]])
        os._exit(1)


if __name__ == "__main__":
    inbox = SimpleQueue[Any]()
    given = follow_parent(on_message=inbox.put)
    configure_logging("[updater] ")
    Updater(given, inbox, reply_channel()).run()
