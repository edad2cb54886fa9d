"""The gateway's process. `sampler.serving.gateway` starts it, and it ends with its parent."""

import asyncio
import resource
import shutil
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import uvicorn

from sampler.errors import StartupError
from sampler.frontend.limits import MAX_OPEN_CALLS
from sampler.gateway.app import create_app
from sampler.gateway.core import Core
from sampler.process import configure_logging, follow_parent, reply_channel, without_collections
from sampler.serving.access import bind, join_address
from sampler.serving.gateway import GatewaySettings
from trainer_bridge import AsyncSamplerClient


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, core: Core) -> None:
        super().__init__(config)
        self._core = core

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._core.gate.close()
        await super().shutdown(sockets)


async def _serve(settings: GatewaySettings, reply: Callable[[object], object]) -> None:
    access, options = settings.access, settings.options
    async with AsyncSamplerClient(f"unix:{settings.socket_path}", token=access.token) as client:
        with without_collections():
            core = Core(client, settings, await client.status())
        config = uvicorn.Config(
            create_app(core),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            backlog=MAX_OPEN_CALLS,
            # Longer than any client keeps a connection, or one would be closed as it is reused.
            timeout_keep_alive=3600,
            ssl_certfile=options.tls_cert,
            ssl_keyfile=options.tls_key,
        )
        if not (sockets := bind(access)):
            raise StartupError(f"{access.host} has no address on this machine")
        for each in sockets:  # Its connections inherit this.
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = join_address(access.host, sockets[0].getsockname()[1])
        reply({"url": f"{'https' if options.tls_cert else 'http'}://{address}"})
        await _Server(config, core).serve(sockets)


def _remove_socket(settings: GatewaySettings) -> None:
    shutil.rmtree(Path(settings.socket_path).parent, ignore_errors=True)


def main() -> None:
    settings, reply = follow_parent(_remove_socket), reply_channel()
    configure_logging("[http] ")
    # Each request holds a connection, and the usual soft limit is 1,024 files.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        asyncio.run(_serve(settings, reply))
    except StartupError as error:
        reply({"error": str(error)})


if __name__ == "__main__":
    main()
