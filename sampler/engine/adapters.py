"""Which LoRA adapters an `EngineClient` serves, and the order of their updates.

An update is received, and waits for its adapter's rollouts, on the caller's thread. Only its commit
takes a turn on the control thread, so one slow trainer of a sweep holds up no other.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from sampler.api import Chunk
from sampler.engine.lifecycle import Lifecycle, Ownership
from sampler.errors import InvalidRequestError, NotServingError
from sampler.weight_sync.update import Begin, Mode

T = TypeVar("T")

MAX_NAME_BYTES = 256

log = logging.getLogger(__name__)


class Served(NamedTuple):
    version: int
    ownership: Ownership


class Committed(NamedTuple):
    version: int
    paused_seconds: float


@dataclass(frozen=True)
class AdapterUpdate:
    """The steps of an open transaction."""

    write: Callable[[Chunk], None]
    verify: Callable[[], None]
    commit: Callable[[int | None], Committed]


class Adapters:
    """Any thread but the control thread may call it."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self.served: dict[str, Served] = {}
        """Replaced at each change, so that it can be read without a lock."""
        self._lifecycle, self._engine = lifecycle, lifecycle.engine
        self._turns = threading.Condition()
        self._changing: set[str] = set()
        self._dropping: set[str] = set()

    def require(self, name: str) -> None:
        if name in (served := self.served) and name not in self._dropping:
            return
        others = ", ".join(map(repr, sorted(served.keys() - {name}))) or "none"
        advice = f"it has {others}; call sync_adapter()"
        if not self._engine.info.max_adapters:
            advice = "it was started without --max-adapters"
        raise InvalidRequestError(f"the sampler has no adapter {name!r:.300}: {advice}")

    @contextmanager
    def update(
        self, name: str, config_json: str, begin: Begin, check_cancelled: Callable[[], None]
    ) -> Iterator[AdapterUpdate]:
        """Unless the block commits the update, nothing changes."""
        store = self._engine.adapters
        self._check_begin(name, begin)

        def write(chunk: Chunk) -> None:
            if chunk.sparse:
                raise InvalidRequestError("an adapter's chunks cannot be sparse")
            store.write(name, chunk)

        def commit(version: int | None) -> Committed:
            store.verify(name)
            with self._lifecycle.without_samples(name, begin.mode, check_cancelled):
                return self._in_turn(
                    lambda: self._commit(name, version, begin.owner), check_cancelled
                )

        with self._alone(name, self._check_room, check_cancelled):
            try:
                store.begin(name, config_json, begin.tensors)
                yield AdapterUpdate(write, lambda: store.verify(name), commit)
            finally:
                store.end(name)

    def drop(self, name: str, mode: Mode, check_cancelled: Callable[[], None]) -> None:
        if mode == "in_flight":
            raise InvalidRequestError(
                "rollouts cannot go on without their adapter; use mode 'wait' or 'abort'"
            )

        def drop() -> None:
            self._engine.adapters.drop(name)
            self.served = {key: each for key, each in self.served.items() if key != name}
            log.info("Adapter %r dropped", name)

        with self._alone(name, self.require, check_cancelled):
            self._dropping.add(name)
            try:
                with self._lifecycle.without_samples(name, mode, check_cancelled):
                    self._in_turn(drop, check_cancelled)
            finally:
                self._dropping.remove(name)

    def _commit(self, name: str, version: int | None, owner: str) -> Committed:
        before, ownership = self.served, Ownership(owner, synced=True)
        if old := before.get(name):
            ownership = old.ownership if old.ownership == ownership else ownership
            # First, so that no token of the new owner's reaches an exclusive call of the old one.
            self.served = before | {name: old._replace(ownership=ownership)}
        version = (old.version if old else 0) + 1 if version is None else version
        try:
            paused = self._engine.adapters.commit(name, version)
        except BaseException:
            self.served = before
            raise
        self.served = before | {name: Served(version, ownership)}
        log.info("Version %d of the adapter %r committed", version, name)
        return Committed(version, paused)

    def _check_begin(self, name: str, begin: Begin) -> None:
        if not (0 < len(name.encode()) <= MAX_NAME_BYTES and name.isprintable()):
            raise InvalidRequestError(
                f"an adapter's name must be 1 to {MAX_NAME_BYTES} bytes of printable text, "
                f"not {name!r:.300}"
            )
        if not self._engine.info.max_adapters:
            raise NotServingError(
                f"the sampler has no room for the adapter {name!r}: start it with --max-adapters"
            )
        if begin.bucket or begin.staging not in (None, "host"):
            raise InvalidRequestError("an adapter travels over gRPC, and is staged on the host")

    def _check_room(self, name: str) -> None:
        """An update of a new name holds its room from its beginning."""
        taken, most = self.served.keys() | self._changing, self._engine.info.max_adapters
        if name not in taken and len(taken) >= most:
            raise MemoryError(
                f"the adapter {name!r} does not fit: --max-adapters {most} is taken up by "
                f"{', '.join(map(repr, sorted(taken)))}; call drop_adapter()"
            )

    @contextmanager
    def _alone(
        self, name: str, check: Callable[[str], None], check_cancelled: Callable[[], None]
    ) -> Iterator[None]:
        """Changes to one adapter take turns. `check` runs when this one's turn has come."""
        with self._turns:
            while not self._turns.wait_for(lambda: name not in self._changing, 0.1):
                check_cancelled()
            check(name)
            self._changing.add(name)
        try:
            yield
        finally:
            with self._turns:
                self._changing.remove(name)
                self._turns.notify_all()

    def _in_turn(self, action: Callable[[], T], check_cancelled: Callable[[], None]) -> T:
        def run() -> T:
            check_cancelled()  # An update of the base may have taken long.
            return action()

        return self._engine.control.submit(run).result()
