"""Makes one transaction of an update's HTTP calls. The updater's process moves the tensors."""

import asyncio
import logging
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from grpc import StatusCode

from sampler.errors import AbortedError
from sampler.gateway.errors import Refusal
from sampler.gateway.gate import Gate
from sampler.process import replies, send, start_child
from sampler.serving.gateway import GatewaySettings
from sampler_protos.errors import SamplerError
from sampler_protos.transfer.framing import MAX_VERSION

_ALONE = "a call outside /pause_generation and /continue_generation must be a whole update"

log = logging.getLogger(__name__)


class Updates:
    """Broadcasts that come during a pause, or after `begin`, wait for `finish` to commit them."""

    def __init__(self, settings: GatewaySettings, gate: Gate, read_only: bool) -> None:
        self._settings, self._gate, self._read_only = settings, gate, read_only
        self._updater: subprocess.Popen[bytes] | None = None
        self._groups: set[str] = set()
        self._lock = asyncio.Lock()
        self._reply: asyncio.Future[Any] | None = None
        self._begun = False
        self._open = False
        """Whether a transaction has tensors that are not committed."""
        self._failure: str | None = None
        """Why the latest transaction was rolled back, until `finish` has reported it."""
        self._next_label: str | None = None
        self._labels: dict[int, str] = {}
        """What the trainer calls the latest version. SGLang's versions are any text."""

    def label_of(self, version: int) -> str:
        return self._labels.get(version, str(version))

    def relabel(self, current: int, label: str) -> None:
        """Names the open transaction's weights, or else the current ones."""
        self._check_writable()
        if self._open:
            self._next_label = label
        else:
            self._labels = {current: label}

    async def load(self, folder: str, label: str | None = None) -> None:
        self._record(await self._read("load", folder, _number(label)), label)

    async def load_adapter(self, name: str, folder: str) -> None:
        await self._read("load_adapter", name, folder)

    def check_may_change(self) -> None:
        """Any other change would wait for an open transaction, whose trainer may wait for it."""
        self._check_writable()
        if self._open:
            raise Refusal("an update over a process group is in progress", status=409)

    async def join(self, group: str, address: str, rank: int, size: int, backend: str) -> None:
        self._check_writable()
        if group in self._groups:
            self.abandon(f"another trainer has made the group {group!r}")
        async with self._lock:
            self._groups.add(group)
            try:
                await self._command("join", group, address, rank, size, backend)
            except SamplerError:
                self._groups.discard(group)
                raise

    async def leave(self, group: str) -> None:
        async with self._lock:
            if group in self._groups:
                self._groups.remove(group)
                await self._command("leave", group)

    def begin(self) -> None:
        self._check_writable()
        self._begun, self._failure = True, None

    def forget_failure(self) -> None:
        self._failure = None

    async def receive(self, group: str, tensors: list[Any], label: str | None) -> None:
        """`tensors` has the name, dtype and shape of each broadcast."""
        self._check_writable()
        async with self._lock:
            if not self._groups:
                cause = f"the update has failed: {self._failure}" if self._failure else None
                raise Refusal(cause or "call /init_weights_update_group first", status=409)
            alone = not (self._open or self._begun or self._gate.paused)
            self._open, self._next_label = True, label or self._next_label
            await self._transfer("receive", group, tensors, _number(label))
            try:
                if alone:
                    await self._commit()
            except SamplerError as error:
                raise SamplerError(error.code, f"{_ALONE}, and {error.message}") from None

    async def finish(self) -> None:
        """Commits the open transaction, if there is one, or tells of its failure."""
        try:
            if self._open:
                async with self._lock:
                    if self._open:
                        await self._commit()
            if self._failure:
                raise AbortedError(f"the update was rolled back: {self._failure}")
        finally:
            self._begun, self._failure = False, None

    def abandon(self, cause: str) -> None:
        """Ends the updater, which closes its groups and rolls back. The trainer may be gone."""
        if updater := self._updater:
            log.warning("Ending the updater: %s", cause)
            self._updater, self._groups = None, set()
            updater.kill()
            self._roll_back(cause)
            if self._reply and not self._reply.done():
                self._reply.set_exception(AbortedError(cause))

    def _check_writable(self) -> None:
        if self._read_only:
            raise Refusal("this server runs with --read-only, and refuses updates", status=403)

    async def _read(self, *command: object) -> Any:
        """Has the updater sync from a folder."""
        self._check_writable()
        if self._settings.options.weights_root is None:
            message = "weights are read from disk only under --weights-root, and it was not given"
            raise Refusal(message, status=403)
        async with self._lock:
            self.check_may_change()
            return await self._command(*command)

    async def _commit(self) -> None:
        self._record(await self._transfer("commit"), self._next_label)
        self._open, self._next_label, self._failure = False, None, None

    async def _transfer(self, *command: object) -> Any:
        try:
            return await self._command(*command)
        except SamplerError as error:
            self._roll_back(error.message)
            raise

    def _roll_back(self, cause: str) -> None:
        """Also ends the pause, which a trainer that has failed never would."""
        self._failure = cause if self._open else self._failure
        self._open, self._begun, self._next_label = False, False, None
        self._gate.resume()

    def _record(self, version: int, label: str | None) -> None:
        self._labels = {version: label} if label else {}

    async def _command(self, *command: object) -> Any:
        """Hold the lock. Cancelling it abandons the updater, which may be blocked in a call."""
        updater = self._updater = self._updater or self._start()
        self._reply = asyncio.get_running_loop().create_future()
        with suppress(BrokenPipeError):  # Its end is on its way through `_on_message`.
            send(updater, command)
        try:
            return await self._reply
        except asyncio.CancelledError:
            self.abandon("the trainer disconnected")
            raise

    def _start(self) -> subprocess.Popen[bytes]:
        command, loop = (
            [sys.executable, "-m", "sampler.gateway.updater"],
            asyncio.get_running_loop(),
        )
        updater = start_child(command, self._settings, stdout=subprocess.PIPE)

        def listen() -> None:
            for message in replies(updater):
                loop.call_soon_threadsafe(self._on_message, updater, *message)
            cause = f"the updater's process exited with status {updater.wait()}"
            loop.call_soon_threadsafe(self._on_message, updater, "ended", cause)

        threading.Thread(target=listen, name="updater", daemon=True).start()
        return updater

    def _on_message(self, sender: subprocess.Popen[bytes], kind: str, content: Any) -> None:
        if sender is not self._updater:
            return
        if kind == "ended":
            self.abandon(content)
        elif self._reply and not self._reply.done():
            if kind == "OK":
                self._reply.set_result(content)
            else:
                self._reply.set_exception(SamplerError(StatusCode[kind], content))


def _number(label: str | None) -> int | None:
    """A label that is a number becomes the version that gRPC clients see too."""
    return int(label) if label and label.isdecimal() and int(label) <= MAX_VERSION else None
