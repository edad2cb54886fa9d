"""Time the reference workloads through gRPC, with routes, on random weights.

    python benchmarks/rollout.py MODEL_FOLDER [--layers N] [--repeats N] [--runs NAME ...] [FLAGS]

MODEL_FOLDER needs only a config.json. FLAGS go to `serve`. Each workload prints one JSON line.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

# As a script, this finds the checkout without an install; so does the server that it starts.
ROOT = Path(__file__).resolve().parent.parent
sys.path[:1] = [str(ROOT), str(ROOT / "kernels"), str(ROOT / "protos")]
os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path[:3], os.environ.get("PYTHONPATH", "")])

import numpy as np  # noqa: E402

from benchmarks import workloads  # noqa: E402
from benchmarks.servers import gpu_name  # noqa: E402
from benchmarks.shapes import shape_name, shortened  # noqa: E402
from examples.local_sampler import local_sampler  # noqa: E402
from trainer_bridge import Rollout, SamplerClient  # noqa: E402


def experts_touched(rollouts: list[Rollout], step: int) -> float:
    """Distinct experts per layer that all samples used for their `step`-th new token."""
    rows = [r.routes[step - len(r.token_ids)] for r in rollouts if r.routes is not None]
    return float(np.mean([len(np.unique(layer)) for layer in np.stack(rows, axis=1)]))


def generate(
    client: SamplerClient, groups: list[workloads.Group], top_p: float = 1.0
) -> tuple[float, list[Rollout]]:
    start = time.perf_counter()
    results = client.generate(
        [group.prompt for group in groups],
        n=groups[0].samples,
        max_new_tokens=[group.new_tokens for group in groups],
        top_p=top_p,
        seed=0,
        ignore_eos=True,
        routes=True,
    )
    return time.perf_counter() - start, [rollout for group in results for rollout in group]


def measure(client: SamplerClient, run: str, seeds: range) -> dict[str, object]:
    name, _, top_p = run.partition("@")
    before, seconds = client.status(), []
    for seed in seeds:
        groups = workloads.groups(name, before.vocab_size, seed)
        elapsed, rollouts = generate(client, groups, float(top_p or 1))
        seconds.append(round(elapsed, 3))
    tokens = sum(len(rollout.token_ids) for rollout in rollouts)
    recomputed = client.status().recomputed_tokens - before.recomputed_tokens
    return {
        "workload": name,
        "top_p": float(top_p or 1),
        "tokens": tokens,
        "seconds": seconds,
        "best_tokens_per_s": round(tokens / min(seconds)),
        "experts_touched": round(experts_touched(rollouts, step=20), 1),
        "recomputed_share": round(recomputed / (tokens * len(seeds)), 4),
        "bit_exact": before.bit_exact,
        "kv_tokens": before.kv_tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--runs",
        nargs="+",
        default=workloads.REFERENCE,
        help=f"any of {', '.join(workloads.WORKLOADS)}; grpo@0.95 sets top-p",
    )
    args, serve_flags = parser.parse_known_args()

    started = time.perf_counter()
    with (
        shortened(args.model, args.layers) as folder,
        local_sampler(folder, "--random-weights", *serve_flags) as address,
        SamplerClient(address) as client,
    ):
        status = client.status()
        setting = {
            "engine": "moe-sampler",
            "startup_s": round(time.perf_counter() - started),
            "gpu": gpu_name() if status.device == "cuda" else "none",
            "model": shape_name(args.model, args.layers),
            "expert_dtype": status.expert_dtype,
        }
        warm_up = workloads.groups("grpo", status.vocab_size, -1)
        generate(client, [workloads.Group(group.prompt, group.samples, 8) for group in warm_up])
        used: list[str] = []
        for run in args.runs:
            # A workload never repeats a seed, so its prompts always find the prefix cache cold.
            first = used.count(name := run.partition("@")[0]) * args.repeats
            used.append(name)
            result = measure(client, run, range(first, first + args.repeats))
            print(json.dumps(setting | result), flush=True)


if __name__ == "__main__":
    main()
