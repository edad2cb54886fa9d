"""How close two unequal replicas come to their summed speeds, beside round-robin.

Replicas are real server processes with a tiny random model on the CPU. Each step is made to last a
set wall-clock time, as a GPU's does, and 1.5 times as long on the second replica. Unlike a busy
loop or a priority, that ratio does not depend on what else the machine runs.

With --episodes FILE, steps are not paced. It counts the prompt tokens that one server and a fleet
compute for recorded episodes, with a call for each turn. Other flags go to `serve`.
"""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks import recordings
from benchmarks.servers import VOCAB_SIZE, serving, tiny_model
from benchmarks.workloads import long_tailed
from trainer_bridge import AsyncSamplerClient, SamplerClient

PACED = (sys.executable, "-m", "benchmarks.fleet", "paced")
"""Takes the arguments of `moe-sampler`. $STEP_MS lists the replicas' step times; a lone server
takes the last."""
SAMPLES = 4
KINDS = "stated", "hidden"


def pace(replica: int) -> None:
    """A step of 32 tokens takes the time in $STEP_MS, of which a quarter grows with the tokens."""
    from sampler.scheduling.plan import StepPlan
    from sampler.worker.runner import Launched, ModelRunner

    times = [float(text) / 1000 for text in os.environ["STEP_MS"].split(",")]
    seconds, launch, due = times[replica], ModelRunner.launch, 0.0

    def paced(runner: ModelRunner, plan: StepPlan) -> Launched:
        nonlocal due
        started = time.monotonic()
        # A step that the host made late is made up for by the next few.
        due = max(due, started - 4 * seconds) + seconds * (0.75 + len(plan.tokens) / 128)
        launched = launch(runner, plan)
        now = time.monotonic()
        # On a host too busy to keep the pace at all, the ratio still holds.
        time.sleep(max(due - now, (now - started) * (seconds / min(times) - 1)))
        return launched

    ModelRunner.launch = paced  # type: ignore[method-assign, assignment]


def run_paced(arguments: list[str]) -> int:
    from sampler.cli.main import main as command_line
    from sampler.fleet import processes
    from sampler.serving import replica

    if arguments[0] == "replica":
        pace(int(arguments[1]))
        return replica.main()
    processes.COMMAND = (*PACED, "replica")
    if "--replicas" not in arguments:
        pace(-1)
    return command_line(arguments)


def batch(kind: str, groups: int, seed: int) -> dict[str, Any]:
    """Arguments of `generate`; the lists have one entry per prompt."""
    rng = random.Random(seed)
    each = {
        "prompts": [[rng.randrange(VOCAB_SIZE) for _ in range(8)] for _ in range(groups)],
        "seed": [rng.getrandbits(60) for _ in range(groups)],
    }
    if kind == "stated":  # Log-normal lengths, which the server can read from the call.
        lengths = long_tailed(groups, median=32, cap=256)
        rng.shuffle(lengths)
        return {**each, "max_new_tokens": lengths}
    # As in real use, a rollout ends when it happens to draw a stop token.
    return {**each, "max_new_tokens": 256, "stop_token_ids": tuple(range(6))}


def timed(clients: Sequence[SamplerClient], call: dict[str, Any]) -> tuple[float, list[int]]:
    """Deals the groups out in turn. Returns the seconds, and each rollout's length."""

    def part(index: int) -> list[int]:
        own: dict[str, Any] = {
            name: value[index :: len(clients)] if isinstance(value, list) else value
            for name, value in call.items()
        }
        groups = clients[index].generate(**own, n=SAMPLES, ignore_eos=True)
        return [len(rollout.token_ids) for group in groups for rollout in group]

    started = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        lengths = [length for own in pool.map(part, range(len(clients))) for length in own]
    return time.perf_counter() - started, lengths


async def play(address: str, calls: Sequence[recordings.Call]) -> None:
    """The model draws its own replies, of the recorded lengths."""

    async def episode(call: recordings.Call, turns: list[recordings.Turn], seed: int) -> None:
        tokens = call.prompt
        for given, reply in turns:
            [[turn]] = await client.generate(
                [tokens + given], max_new_tokens=len(reply), seed=seed, ignore_eos=True
            )
            tokens = turn.prompt_ids + turn.token_ids

    seeds = count()
    async with AsyncSamplerClient(address) as client:
        await asyncio.gather(*(episode(c, e, next(seeds)) for c in calls for e in c.episodes))


def count_prefills(path: Path, flags: list[str]) -> None:
    recording, model = recordings.load(path, VOCAB_SIZE, None, count()), tiny_model()
    decodes = sum(len(new) - 1 for call in recording.calls for e in call.episodes for _, new in e)
    model.config.max_position_embeddings = recording.longest
    print("replicas  prompt tokens  cached tokens  moved  generated by each")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for fleet in (), ("--replicas", 2):
            with serving(folder, *flags, *fleet) as (address, _), SamplerClient(address) as client:
                asyncio.run(play(address, recording.calls))
                time.sleep(1)  # A fleet's counts lag.
                status = client.status()
                moved = sum(replica.moved_rollouts for replica in status.replicas)
                print(
                    f"{len(status.replicas) or 1:8} {status.computed_tokens - decodes:14,} "
                    f"{status.cached_tokens:14,} {moved:6} ",
                    *(replica.generated_tokens for replica in status.replicas),
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--episodes", type=Path)
    parser.add_argument("--groups", type=int, default=160)
    parser.add_argument("--lengths", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--step-ms", type=float, default=40)
    parser.add_argument("--slowdown", type=float, default=1.5)
    parser.add_argument("--repeats", type=int, default=2)
    args, serve_flags = parser.parse_known_args()
    if args.episodes:
        return count_prefills(args.episodes, serve_flags)
    steps = str(args.step_ms), str(args.step_ms * args.slowdown)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        tiny_model().save_pretrained(folder)

        def start(step_ms: str, *flags: object) -> SamplerClient:
            flags = "--max-running", 32, "--kv-tokens", 32768, "--no-prefix-cache", *flags
            flags += tuple(serve_flags)
            address, _ = stack.enter_context(
                serving(folder, *flags, command=PACED, STEP_MS=step_ms)
            )
            return stack.enter_context(SamplerClient(address))

        alone = [start(steps[0]), start(",".join(steps))]
        fleet = start(",".join(steps), "--replicas", 2)
        print(
            "lengths  median  longest    fast    slow   ideal   round-robin          fleet  moved"
        )
        for kind in args.lengths:
            for seed in range(args.repeats):
                call = batch(kind, args.groups, seed)
                with ThreadPoolExecutor() as pool:
                    runs = pool.map(timed, [[client] for client in alone], [call] * 2)
                    (fast, lengths), (slow, _) = runs
                ideal = 1 / (1 / fast + 1 / slow)
                in_turn, _ = timed(alone, call)
                moved = -sum(replica.moved_rollouts for replica in fleet.status().replicas)
                together, _ = timed([fleet], call)
                moved += sum(replica.moved_rollouts for replica in fleet.status().replicas)
                print(
                    f"{kind:7} {statistics.median(lengths):7.0f} {max(lengths):8} "
                    f"{fast:6.2f}s {slow:6.2f}s {ideal:6.2f}s "
                    f"{in_turn:6.2f}s {in_turn / ideal - 1:+6.1%} "
                    f"{together:6.2f}s {together / ideal - 1:+6.1%} {moved:5}",
                    flush=True,
                )
        speeds = [replica.speed for replica in fleet.status().replicas]
        print(f"The fleet measured replica 0 as {speeds[0] / speeds[1]:.2f} times as fast as 1")


if __name__ == "__main__":
    sys.exit(run_paced(sys.argv[2:])) if sys.argv[1:2] == ["paced"] else main()
