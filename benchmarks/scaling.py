"""Host time and memory per token, at ten times the prompts per call and ten times the length.

The server is a real process with all but the model: a stand-in draws each step's tokens at once,
so that what remains is the work that a GPU's host does, attention planning included. Routes have
the shape of Qwen3-30B-A3B's. The usual call is the `grpo` workload.
"""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.servers import serving
from benchmarks.workloads import long_tailed
from trainer_bridge import SamplerClient

HOLLOW = (sys.executable, "-m", "benchmarks.scaling", "hollow")
CASES = {"usual": (1, 1), "10x prompts": (10, 1), "10x length": (1, 10)}
VOCAB_SIZE = 256
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 2,
    "moe_intermediate_size": 1,
    "num_hidden_layers": 48,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 2,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 16384,
}


def run_hollow(arguments: list[str]) -> int:
    from sampler.cli.main import main as command_line
    from sampler.fleet import processes
    from sampler.serving import replica

    processes.COMMAND = (*HOLLOW, "replica")
    if "--replicas" not in arguments or arguments[arguments.index("--replicas") + 1] == "1":
        from sampler.worker.runner import ModelRunner
        from sampler_kernels import attention_plan, attention_ref

        def draw(runner: ModelRunner, _: object, shape: Any, __: object) -> None:
            runner._device.drawn[:, 0].random_(VOCAB_SIZE)
            runner._device.routes[: shape.rows] = 1

        ModelRunner._compute = draw  # type: ignore[method-assign, assignment]
        attention_ref.plan = lambda spans, *_: attention_plan.plan_work(spans, 8, 33)
    return replica.main() if arguments[0] == "replica" else command_line(arguments)


def measure(folder: str, more: int, longer: int, args: argparse.Namespace) -> tuple[float, ...]:
    """Per new token: the server's CPU seconds, the client's, and the server's peak bytes."""
    rng, lengths = random.Random(0), long_tailed(32, median=256, cap=1024) * more
    flags = "--random-weights", "--max-step-tokens", 8192, "--kv-tokens", args.kv_tokens
    with (
        serving(folder, *flags, "--replicas", args.replicas, command=HOLLOW) as (address, pid),
        SamplerClient(address) as client,
    ):
        client.generate([[5, 6]], n=8, max_new_tokens=8, routes=args.routes)
        server = [psutil.Process(pid), *psutil.Process(pid).children()]
        idle = peak = sum(process.memory_info().rss for process in server)
        done = threading.Event()

        def watch() -> None:
            nonlocal peak
            while not done.wait(0.05):
                peak = max(peak, sum(process.memory_info().rss for process in server))

        def clocks() -> tuple[float, float]:
            return sum(sum(process.cpu_times()[:2]) for process in server), time.thread_time()

        threading.Thread(target=watch, daemon=True).start()
        prompts = [rng.choices(range(VOCAB_SIZE), k=512 * longer) for _ in lengths]
        limits, before = [length * longer for length in lengths], clocks()
        stream = client.stream(prompts, 8, limits, ignore_eos=True, routes=args.routes)
        tokens = sum(len(rollout.token_ids) for rollout in stream)
        spent = [after - start for after, start in zip(clocks(), before, strict=True)]
        done.set()
    assert tokens == 8 * sum(limits)
    return tuple(value / tokens for value in (*spent, peak - idle))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--kv-tokens", type=int, default=2**20)
    parser.add_argument("--routes", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    print(f"{'per new token':14}{'server µs':>18}{'client µs':>18}{'server bytes':>18}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        usual: tuple[float, ...] = ()
        for name, (more, longer) in CASES.items():
            figures = measure(folder, more, longer, args)
            usual = usual or figures
            cells = zip(figures, usual, [1e6, 1e6, 1], strict=True)
            text = "".join(f"{now * unit:10.1f} ({now / base:4.2f}x)" for now, base, unit in cells)
            print(f"{name:14}{text}", flush=True)


if __name__ == "__main__":
    sys.exit(run_hollow(sys.argv[2:])) if sys.argv[1:2] == ["hollow"] else main()
