"""Checks that several GPUs give the bits of one, and times them. Random weights.

    python -m benchmarks.ranks MODEL_FOLDER --ranks N [--check-layers N] [--layers N] [FLAGS]

First a few layers, which one GPU can hold, run on one rank and then on N with each kind of
attention parallelism. Then the whole model runs with each kind. Every server is compared with the
first of its depth, before and after its experts are shuffled, and prints a JSON line per workload.
The exit status is 1 if any differs. Where no bits are promised, as on CPUs, tokens are compared.

MODEL_FOLDER needs only a config.json. FLAGS go to `serve`.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.shapes import shape_name, shortened
from benchmarks.timing import SamplerTimer
from examples.local_sampler import local_sampler
from sampler.cli.main import main as command_line
from sampler.placement.files import read_plan, write_plan
from trainer_bridge import SamplerClient

Outcomes = list[object]


def outcomes(client: SamplerClient, ranks: int) -> Outcomes:
    """Rows for every rank; a repeated call, which can be drafted; and rows for only one rank."""
    status, rng = client.status(), np.random.default_rng(0)
    lengths = [*rng.integers(1, 200, 2 * ranks), min(1700, status.max_model_len // 2)]
    *many, lone = (rng.integers(status.vocab_size, size=length).tolist() for length in lengths)
    found: Outcomes = []
    for prompts, temperature in (many, 1), (many, 0), (many, 0), ([lone], 1):
        groups = client.generate(
            prompts, n=2, max_new_tokens=24, temperature=temperature, seed=0, ignore_eos=True,
            routes=True,
        )  # fmt: skip
        for rollout in (rollout for group in groups for rollout in group):
            if rollout.finish_reason != "length":
                raise SystemExit(f"A rollout ended by {rollout.finish_reason}: {rollout.error}")
            found.append(rollout.token_ids)
            if status.bit_exact:
                found += rollout.logprobs.tobytes(), np.asarray(rollout.routes).tobytes()
    return found


def shuffle_experts(address: str, path: Path) -> None:
    def move(flag: str) -> None:
        with redirect_stdout(sys.stderr):
            if command_line(["move", "--address", address, flag, str(path)]):
                raise SystemExit("The experts could not be moved")

    move("--save")
    plan = read_plan(path)
    shuffled = np.random.default_rng(0).permuted(plan.device_of_expert, axis=1)
    write_plan(path, replace(plan, device_of_expert=shuffled))
    move("--plan")


def compare(
    folder: str, layouts: dict[str, list[str]], args: argparse.Namespace
) -> Iterator[dict[str, object]]:
    expected = None
    for name, flags in layouts.items():
        started = time.perf_counter()
        with (
            local_sampler(folder, "--random-weights", *flags) as address,
            SamplerClient(address) as client,
        ):
            timer = SamplerTimer(address, client, time.perf_counter() - started)
            found = [outcomes(client, args.ranks)]
            shuffle_experts(address, Path(folder, "plan.json"))
            found.append(outcomes(client, args.ranks))
            expected = expected or found[0]
            verdict = {
                "layout": name,
                "compared": "bits" if timer.setting["bit_exact"] else "tokens",
                "same": all(each == expected for each in found),
            }
            for run in args.runs:
                yield verdict | timer.time_run(run, args.repeats) | timer.setting


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("model", type=Path)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--check-layers", type=int, default=4, help="that one GPU can hold")
    parser.add_argument("--layers", type=int, help="in place of the whole model")
    parser.add_argument("--device", default="auto", help="as for `serve`; one rank takes the first")
    workloads.add_arguments(parser)
    parser.set_defaults(runs=[workloads.Run("grpo"), workloads.Run("tail")], repeats=1)
    args, flags = parser.parse_known_args()
    try:
        most = json.loads((args.model / "config.json").read_text())["num_hidden_layers"]
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"{args.model} has no usable config.json: {error!r}")
    whole = most if args.layers is None else args.layers
    if args.ranks < 2 or min(args.check_layers, args.repeats) < 1 or not 1 <= whole <= most:
        parser.error(f"it needs 2 ranks or more, 1 to {most} layers, and at least 1 repeat")

    one = {"one rank": [*flags, "--device", args.device.partition(",")[0]]}
    flags += "--device", args.device, "--expert-parallel", str(args.ranks)
    several = {mode: [*flags, "--attention-parallel", mode] for mode in ("replicated", "data")}
    depths = {min(args.check_layers, whole): one | several}
    depths.setdefault(whole, several)
    same = True
    for layers, layouts in depths.items():
        with shortened(args.model, layers) as folder:
            for line in compare(folder, layouts, args):
                print(json.dumps({"model": shape_name(args.model, layers)} | line), flush=True)
                same &= bool(line["same"])
    print("All layouts agree." if same else "SOME LAYOUTS DIFFER.", file=sys.stderr)
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
