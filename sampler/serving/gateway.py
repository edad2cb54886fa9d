"""Starts and stops the HTTP gateway's process. Its code is in `sampler.gateway`."""

import asyncio
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import grpc

from sampler.api import EngineInfo
from sampler.errors import StartupError
from sampler.process import replies, start_child
from sampler.serving.access import Access, check_port


@dataclass(frozen=True, kw_only=True)
class GatewayOptions:
    http_port: int | None = None
    weights_root: Path | None = None
    routed_experts: str | None = None
    """The form in which vLLM's token API returns routes, if it does."""
    device: str = "auto"
    """The engine's, on which NCCL's broadcasts are received."""
    tls_cert: Path | None = None
    tls_key: Path | None = None


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    """What the gateway's process is started with."""

    options: GatewayOptions
    access: Access
    """Of the HTTP port."""
    socket_path: str
    """Where the gRPC service listens for the gateway."""
    info: EngineInfo


class GatewayProcess:
    def __init__(self, options: GatewayOptions, access: Access, server: grpc.aio.Server) -> None:
        """Call before the server starts. Refuses a port that is taken, before the model loads."""
        assert options.http_port is not None
        self._options, self._access = options, replace(access, port=options.http_port, tls=None)
        check_port(self._access)
        # A Unix socket in a private folder, since the server's certificate need not name loopback.
        self._folder = tempfile.TemporaryDirectory(prefix="moe-sampler-")
        self._socket_path = f"{self._folder.name}/grpc"
        try:
            server.add_insecure_port(f"unix:{self._socket_path}")
        except RuntimeError:
            message = f"cannot make the socket {self._socket_path}; set $TMPDIR to a shorter path"
            raise StartupError(message) from None
        self._child: subprocess.Popen[bytes] | None = None

    async def start(self, info: EngineInfo) -> str:
        """Returns the gateway's URL, once it listens."""
        settings = GatewaySettings(
            options=self._options, access=self._access, socket_path=self._socket_path, info=info
        )
        command = [sys.executable, "-m", "sampler.gateway"]
        self._child = start_child(command, settings, stdout=subprocess.PIPE)
        reply = await asyncio.to_thread(next, replies(self._child), {"error": "see the log above"})
        if "error" in reply:
            raise StartupError(f"the HTTP gateway did not start: {reply['error']}")
        return str(reply["url"])

    async def wait(self) -> int:
        """Returns the exit status."""
        assert self._child
        while (status := self._child.poll()) is None:
            await asyncio.sleep(0.1)
        return status

    async def stop(self, seconds: float) -> None:
        """Gives it that long to write its last responses."""
        if self._child:
            self._child.terminate()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wait(), seconds)
        self._folder.cleanup()
