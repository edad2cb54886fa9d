"""A replica's process: one engine, served to its fleet's front end and to nobody else."""

import asyncio
import gc
import logging
import os
import socket
import sys
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import grpc

from sampler.api import Completion, ExpertIds, Job, TokenDelta
from sampler.errors import RankError, StartupError, UnavailableError
from sampler.fleet import remote
from sampler.host_memory import free_host_bytes
from sampler.messages import pack, stream_reader, unpack
from sampler.process import configure_logging, follow_parent, without_collections
from sampler.serving.access import Access, RequireToken, listen
from sampler.serving.handlers import Context, add_service, run_blocking
from sampler.serving.server import SWITCH_INTERVAL
from sampler_protos.channels import create_server

if TYPE_CHECKING:
    from sampler.engine.core import Engine

log = logging.getLogger("sampler.serving.replica")


class ReplicaService:
    """The other end of `RemoteEngine`."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        # More than the front end's Placement service has, so that its polls never wait for traces.
        self._placer_threads = ThreadPoolExecutor(16, "placement")
        self._introduction = remote.Introduction(
            info=engine.info,
            status=engine.status(),
            host=socket.gethostname(),
            pid=os.getpid(),
            free_host_bytes=free_host_bytes(),
            checksum=engine.weights.checksum(),
            rebalances=bool(engine.options.rebalance_seconds),
        )

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers: dict[str, Any] = {
            "Call": grpc.unary_unary_rpc_method_handler(self._call),
            "Jobs": grpc.stream_stream_rpc_method_handler(self._jobs),
        }
        add_service(server, remote.SERVICE, handlers)

    async def _call(self, data: bytes, context: Context) -> bytes:
        name, args = unpack(data)
        if name in ("introduce", "status"):
            return pack(self._engine.status() if name == "status" else self._introduction)
        if name == "weights.interrupt":  # It ends a wait of the control thread.
            self._engine.weights.interrupt()
            return pack(None)

        def call(cancelled: threading.Event) -> bytes:
            if name == "placer.trace":  # In 32 bits, so that the largest fits in a message.
                steps, seconds, max_tokens = args
                trace = self._engine.placer.trace(steps, seconds, max_tokens, cancelled)
                return pack(trace and [trace.counts.astype("int32"), trace.model])
            try:
                result = attrgetter(name)(self._engine)
                return pack(result(*args) if callable(result) else result)
            except RankError as error:  # The replica is lost; it has not refused anything.
                raise UnavailableError(str(error)) from None

        # The placer, which also times the ranks, finds its own way to the control thread.
        for_placer = name.startswith(("placer.", "rank_speeds"))
        threads = self._placer_threads if for_placer else self._engine.control
        return await run_blocking(name, threads, call, context)

    async def _jobs(self, stream: AsyncIterator[bytes], context: Context) -> None:
        outbox, jobs = remote.Outbox(), dict[int, Job]()

        def submit(number: int, requests: list[Any], wants_deltas: bool) -> None:
            sent_routes: dict[int, ExpertIds | None] = {}

            def on_completions(_: Job, completions: list[Completion]) -> None:
                for each in completions:  # A group's prompt routes travel once.
                    same = each.prompt_routes is sent_routes.get(each.request_index)
                    sent_routes[each.request_index] = each.prompt_routes
                    sent = replace(each, prompt_routes=None) if same else each
                    outbox.put("completion", number, sent, same)

            def on_deltas(_: Job, deltas: list[TokenDelta]) -> None:
                outbox.put("deltas", number, deltas)

            outbox.put("received", number)
            jobs[number] = Job(requests, on_completions, on_deltas if wants_deltas else None)
            with suppress(UnavailableError):  # The front end is being told of the crash.
                self._engine.submit(jobs[number])

        async def write() -> None:
            with suppress(grpc.aio.InternalError):  # The front end has gone.
                async for piece in outbox:
                    await context.write(piece)

        self._engine.crashed.add_done_callback(lambda _: outbox.put("crashed", 0))
        reader, writer = stream_reader(), asyncio.create_task(write())
        try:
            async for piece in stream:
                reader.feed(piece)
                for name, number, *args in reader:
                    if name == "submit":
                        submit(number, *args)
                    else:  # The front end cancels every job in the end.
                        job = jobs.pop(number) if name == "cancel" else jobs[number]
                        getattr(self._engine, name)(job, *args)
        finally:
            writer.cancel()


def main() -> int:
    """`LocalProcess` sends the settings, and reads the outcome from stdout."""
    config, host, token, tls = follow_parent()
    configure_logging(f"[replica {config.index}] ")
    sys.setswitchinterval(SWITCH_INTERVAL)
    log.info("Loading %s", config.engine.model)
    with without_collections():
        from sampler.engine.core import Engine

    try:
        asyncio.run(_serve(Engine(config.engine), Access(host=host, port=0, token=token, tls=tls)))
    except StartupError as error:
        print(error, flush=True)
    return 1


async def _serve(engine: "Engine", access: Access) -> None:
    """Until the engine crashes. Otherwise the front end ends this process."""
    assert access.token
    server = create_server([RequireToken(access.token)], keepalive_seconds=None)
    address = listen(server, access)
    ReplicaService(engine).add_to(server)
    await server.start()
    gc.freeze()
    print(f"Serving {engine.options.model} at {address}", flush=True)
    log.error("The engine failed", exc_info=await asyncio.wrap_future(engine.crashed))
    await server.stop(0.1)


if __name__ == "__main__":
    sys.exit(main())
