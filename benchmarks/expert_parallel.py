"""Runs trace, profile, place and move on two real CPU ranks, and times steps. Random weights.

    python -m benchmarks.expert_parallel benchmarks/models/granite-1b-a400m --layers 4 --hogs 0 1

Each rank has a core of its own, and `--hogs` busy loops share rank 1's, which really slows it.
A fraction is a loop of lower priority, so 1.5 leaves the rank 1 / 2.5 of its core. The equal and
the placed server take turns, and a timing is repeated if other programs ran meanwhile.
Needs Linux. Prints one JSON line for each number of hogs.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil

from benchmarks.quiet import Quiet
from benchmarks.shapes import keep_layers
from examples.local_sampler import local_sampler
from sampler.placement.baselines import linear
from sampler.placement.cost import step_time
from sampler.placement.files import read_plan, read_profile, read_trace
from sampler.placement.records import Profile
from trainer_bridge import SamplerClient

T = TypeVar("T")

CORES = sorted(os.sched_getaffinity(0))[-2:]
STEPS = 4


def pin(process: psutil.Process, core: int) -> None:
    for thread in process.threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, {core})


@contextmanager
def two_ranks(model: Path, mode: str, *flags: str) -> Iterator[str]:
    others = set(psutil.Process().children())
    flags += "--expert-parallel", "2", "--device", "cpu", "--random-weights", "--log-interval", "0"
    flags += "--attention-parallel", mode
    with local_sampler(str(model), "--kv-tokens", "16384", *flags) as address:
        [server] = set(psutil.Process().children()) - others
        for rank, core in zip([server, *server.children()], CORES, strict=True):
            pin(rank, core)
        yield address


@contextmanager
def hog(weight: float) -> Iterator[None]:
    loop = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    with subprocess.Popen([sys.executable, "-c", loop]) as process:
        try:
            pin(psutil.Process(process.pid), CORES[1])
            # Linux gives each level of niceness 1.25 times less of a core.
            psutil.Process(process.pid).nice(os.nice(0) + round(-math.log(weight, 1.25)))
            yield
        finally:
            process.kill()


def beside(hogs: float, timing: Callable[[], T]) -> T:
    with ExitStack() as stack:
        for index in range(math.ceil(hogs)):
            stack.enter_context(hog(min(hogs - index, 1)))
        return timing()


def command(*arguments: object) -> None:
    line = [sys.executable, "-m", "sampler.cli", *map(str, arguments)]
    subprocess.run(line, check=True, stdout=sys.stderr)


def step_milliseconds(address: str, rollouts: int, steps: int, seed: int) -> float:
    """Prompts have one token, so that every step is a decode step."""
    prompts = np.random.default_rng(seed).integers(1000, size=(rollouts, 1)).tolist()
    with SamplerClient(address) as client:
        start = time.perf_counter()
        client.generate(prompts, max_new_tokens=steps, seed=seed, ignore_eos=True)
        return (time.perf_counter() - start) * 1000 / steps


def record_trace(address: str, out: Path, rollouts: int, seed: int) -> None:
    with ThreadPoolExecutor(1) as pool:
        tracing = pool.submit(command, "trace", "--address", address, "--out", out, "--steps", 16)
        while not tracing.done():
            step_milliseconds(address, rollouts, 8, seed := seed + 1)
        tracing.result()


def time_ranks(address: str, out: Path, args: argparse.Namespace) -> Profile:
    """With data-parallel attention, this also sets the ranks' shares of the sequences."""
    timing = "--tokens", args.rollouts, "--context", STEPS // 2, "--seconds", args.seconds
    command("profile", "--address", address, "--out", out, *timing)
    return read_profile(out)


def even_out(address: str, out: Path, args: argparse.Namespace) -> None:
    """Undoes any unequal shares of the sequences that noise has led to at start-up."""
    for _ in range(10):
        rest = time_ranks(address, out, args).rest
        if rest and max(rest.sequences) - min(rest.sequences) <= 1:
            return
    raise SystemExit("The two cores are not equally fast; is another program using one?")


def compare(
    args: argparse.Namespace, folder: Path, before: str, hogs: float, quiet: Quiet
) -> dict[str, object]:
    def measure(timing: Callable[[], T]) -> T:
        return quiet.run(partial(beside, hogs, timing))

    trace, fresh, profile, plan = (
        folder / name for name in ("trace.npz", "fresh.npz", "profile.json", "plan.json")
    )
    times, room = np.empty((args.rounds + 1, 2)), str(args.max_experts)
    with two_ranks(folder, args.attention_parallel, "--max-experts", room) as after:
        record_trace(after, trace, args.rollouts, seed=1000)
        record_trace(after, fresh, args.rollouts, seed=2000)
        speeds = measure(partial(time_ranks, after, profile, args))
        command("place", "--trace", trace, "--profile", profile, "--out", plan)
        command("move", "--address", after, "--plan", plan)
        for turn, row in enumerate(times):
            for side in (0, 1) if turn % 2 else (1, 0):
                address = (before, after)[side]
                row[side] = measure(partial(step_milliseconds, address, args.rollouts, STEPS, turn))
    times = times[1:]  # The first round warms up.
    gains = 100 * (1 - times[:, 1] / times[:, 0])

    routing, placed = read_trace(fresh), read_plan(plan)
    old = step_time(routing, speeds, linear(routing, speeds), equal=True)
    new = step_time(routing, speeds, placed)
    fast, slow = (sum(device.microseconds) for device in speeds.devices)
    return {
        "rank_1_slowness": round(slow / fast, 2),
        "rank_1_share_of_experts": round(float(placed.device_of_expert.mean()), 2),
        "sequences": speeds.rest and speeds.rest.sequences,
        "predicted_moe_ms": [round(each.experts, 1) for each in (old, new)],
        "predicted_step_ms": [round(each.whole, 1) for each in (old, new)],
        "measured_step_ms": np.median(times, axis=0).round(1).tolist(),
        "predicted_gain_percent": round(100 * (1 - new.whole / old.whole), 1),
        "gain_percent_quartiles": np.percentile(gains, [25, 50, 75]).round(1).tolist(),
        "rounds_won": f"{(gains > 0).sum()} of {len(gains)}",
        "linear_step_ms_range": np.percentile(times[:, 0], [0, 100]).round(1).tolist(),
        "others_cores_median_and_most": np.percentile(quiet.others_cores, [50, 100])
        .round(2)
        .tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--layers", type=int, help="fewer layers, and as much less vocabulary")
    parser.add_argument("--attention-parallel", default="replicated")
    parser.add_argument("--hogs", type=float, nargs="+", default=[0, 1])
    parser.add_argument("--rollouts", type=int, default=32)
    parser.add_argument("--max-experts", type=int, default=26)
    parser.add_argument("--seconds", type=float, default=10, help="for the profile")
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--patience", type=float, default=600, help="seconds to wait for quiet")
    args = parser.parse_args()
    if not all(0 <= hogs <= 16 for hogs in args.hogs):
        parser.error("--hogs must be from 0 to 16")
    os.environ["OMP_NUM_THREADS"] = "1"

    config = json.loads((args.model / "config.json").read_text())
    if args.layers:
        config["vocab_size"] = config["vocab_size"] * args.layers // config["num_hidden_layers"]
        keep_layers(config, args.layers)
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("config.json").write_text(json.dumps(config))
        with two_ranks(folder, args.attention_parallel) as before:
            Quiet(args.patience).run(partial(even_out, before, folder / "profile.json", args))
            for hogs in args.hogs:
                result = compare(args, folder, before, hogs, Quiet(args.patience))
                print(json.dumps({"hogs": hogs, **result}), flush=True)


if __name__ == "__main__":
    main()
