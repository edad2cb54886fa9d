"""Times weight sync between this process, as the trainer, and a real sampler. Random weights.

    python -m benchmarks.weight_sync benchmarks/models/qwen3-30b-a3b --layers 16 --figures ipc sleep
    python -m benchmarks.weight_sync benchmarks/models/qwen3-30b-a3b --layers 8 --figures ipc \\
        --replicas 2 --device cuda:0,0 --kv-tokens 720896 --max-step-tokens 16 --no-cuda-graphs

Prints one JSON line per figure. Times are medians of whole `sync_weights` calls, checksums and
commit included, after one call that warms up. Unknown flags go to `moe-sampler serve`.
GB/s count the weights once, however many replicas take them. The `nccl` figure needs a sampler on
another GPU than this process, which takes the first.
"""

import argparse
import asyncio
import functools
import itertools
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import grpc
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import keep_layers
from examples.local_sampler import local_sampler
from sampler_protos.channels import Endpoint, create_server, open_channel
from trainer_bridge import SamplerClient
from trainer_bridge.sync import SyncReport

Figure = dict[str, object]


@dataclass
class Bench:
    client: SamplerClient
    model: torch.nn.Module
    repeats: int
    free_before_sampler: int
    bucket_bytes: int | None
    open_sink: Callable[[], grpc.Channel]

    def sync(self, **options: Any) -> SyncReport:
        self.client.sync_weights(self.model, bucket_bytes=self.bucket_bytes, **options)
        assert self.client.last_sync
        return self.client.last_sync

    def ipc(self, transport: str = "ipc") -> Iterator[Figure]:
        for staging in "auto", "in_place":
            options = {"transport": transport, "staging": staging}
            yield summarize([self.sync(**options) for _ in range(self.repeats + 1)][1:])

    def nccl(self) -> Iterator[Figure]:
        return self.ipc("nccl")

    def grpc(self) -> Iterator[Figure]:
        size = self.sync(transport="grpc").weight_bytes
        with self.open_sink() as sink:
            # The bare stream gets the message size that suits it best, in three tries of each.
            message = max(3 * (2**20, 2**22, 2**24), key=lambda n: bare_speed(sink, size // 4, n))
            pairs = [
                (self.sync(transport="grpc"), bare_speed(sink, size, message))
                for _ in range(self.repeats)
            ]
        reports, speeds = zip(*pairs, strict=True)
        speed = size / statistics.median(report.seconds for report in reports)
        yield summarize(list(reports)) | {
            "bare_gb_per_s": round(statistics.median(speeds) / 1e9, 2),
            "bare_message_bytes": message,
            "share_of_bare": round(speed / statistics.median(speeds), 3),
        }

    def delta(self) -> Iterator[Figure]:
        self.sync(delta=True)
        for weight in self.model.parameters():
            bits = weight.data.view(torch.int16)
            bits ^= torch.empty_like(bits).bernoulli_(0.02)
        report = self.sync(delta=True)
        share = round(report.sent_bytes / report.weight_bytes, 4)
        yield summarize([report]) | {"changed": 0.02, "share_of_bytes": share}

    def sleep(self) -> Iterator[Figure]:
        """Reads the whole card's free memory, so nothing else may be using it."""
        for deep in False, True:
            awake, started = self.sampler_gib(), time.perf_counter()
            self.client.sleep(deep=deep)
            slept, asleep = time.perf_counter(), self.sampler_gib()
            self.client.wake()
            yield {
                "deep": deep,
                "awake_gib": awake,
                "asleep_gib": asleep,
                "sleep_seconds": round(slept - started, 2),
                "wake_seconds": round(time.perf_counter() - slept, 2),
            }
        self.sync()

    def sampler_gib(self) -> float:
        return round((self.free_before_sampler - free_gpu_bytes()) / 2**30, 2)


def summarize(reports: list[SyncReport]) -> Figure:
    seconds = statistics.median(report.seconds for report in reports)
    return {
        "staging": reports[0].staging,
        "gb": round(reports[0].weight_bytes / 1e9, 2),
        "seconds": round(seconds, 4),
        "all_seconds": [round(report.seconds, 4) for report in reports],
        "paused_seconds": round(statistics.median(r.paused_seconds for r in reports), 4),
        "gb_per_s": round(reports[0].weight_bytes / seconds / 1e9, 2),
    }


def free_gpu_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0


def bare_speed(channel: grpc.Channel, size: int, message_bytes: int) -> float:
    """Bytes per second of one message sent over and over, with no protobuf, and thrown away."""
    message, count = bytes(range(256)) * (message_bytes // 256), max(size // message_bytes, 1)
    take: Any = channel.stream_unary("/bare.Sink/Take")
    started = time.perf_counter()
    take(itertools.repeat(message, count), timeout=600)
    return count * message_bytes / (time.perf_counter() - started)


def run_sink(pipe: Connection) -> None:
    async def take(messages: AsyncIterator[bytes], context: object) -> bytes:
        async for _ in messages:
            pass
        return b""

    async def serve() -> None:
        server = create_server()
        handler: Any = grpc.stream_unary_rpc_method_handler(take)
        service = grpc.method_handlers_generic_handler("bare.Sink", {"Take": handler})
        server.add_generic_rpc_handlers([service])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        pipe.send(port)
        await server.wait_for_termination()

    asyncio.run(serve())


@contextmanager
def byte_sink() -> Iterator[Callable[[], grpc.Channel]]:
    """A server in another process, with the same gRPC options as the sampler's."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=run_sink, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    try:
        port = functools.cache(ours.recv)  # Asked for late, so that it starts beside the sampler.
        yield lambda: open_channel(Endpoint(address=f"127.0.0.1:{port()}"))
    finally:
        process.kill()


@contextmanager
def sampler(config: Any, flags: list[str]) -> Iterator[SamplerClient]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        flags = ["--random-weights", "--dtype", "bfloat16", *flags]
        with local_sampler(folder, *flags) as address, SamplerClient(address) as client:
            yield client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--layers", type=int, help="fewer layers than the model has")
    parser.add_argument("--figures", nargs="+", choices=["ipc", "nccl", "grpc", "delta", "sleep"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--bucket-mib", type=int, nargs="*", default=[], help="also try these")
    args, flags = parser.parse_known_args()
    on_gpu = torch.cuda.is_available()
    figures = args.figures or (["ipc", "grpc", "delta", "sleep"] if on_gpu else ["grpc", "delta"])
    if not on_gpu and {"ipc", "nccl", "sleep"} & set(figures):
        parser.error("the ipc, nccl and sleep figures need a GPU")

    config = AutoConfig.from_pretrained(args.model)
    keep_layers(vars(config), args.layers)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cuda" if on_gpu else "cpu").tie_weights()
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(std=0.02)

    hardware = (
        torch.cuda.get_device_name() if on_gpu else f"{multiprocessing.cpu_count()} CPU cores"
    )
    setting = {"model": args.model, "layers": config.num_hidden_layers, "hardware": hardware}
    free = free_gpu_bytes()
    with byte_sink() as open_sink, sampler(config, flags) as client:
        setting["replicas"] = len(client.status().replicas) or 1
        for name in figures:
            for mib in [None, *(args.bucket_mib if name in ("ipc", "nccl", "grpc") else ())]:
                bench = Bench(client, model, args.repeats, free, mib and mib * 2**20, open_sink)
                for figure in getattr(bench, name)():
                    line = {"figure": name, **figure, "bucket_mib": mib, **setting}
                    print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
