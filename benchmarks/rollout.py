"""Time the reference workloads through gRPC, with routes, on random weights.

    python benchmarks/rollout.py MODEL_FOLDER [--layers N] [--repeats N] [--runs NAME ...] [FLAGS]

MODEL_FOLDER needs only a config.json. FLAGS go to `serve`. Each workload prints one JSON line.
"""

import argparse
import json
import os
import sys
from pathlib import Path

# As a script, this finds the checkout without an install; so does the server that it starts.
ROOT = Path(__file__).resolve().parent.parent
sys.path[:1] = [str(ROOT), str(ROOT / "kernels"), str(ROOT / "protos")]
os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path[:3], os.environ.get("PYTHONPATH", "")])

from benchmarks import workloads  # noqa: E402
from benchmarks.shapes import shape_name, shortened  # noqa: E402
from benchmarks.timing import sampler_timer  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--layers", type=int)
    workloads.add_arguments(parser)
    args, serve_flags = parser.parse_known_args()

    with (
        shortened(args.model, args.layers) as folder,
        sampler_timer(folder, serve_flags, max(run.longest for run in args.runs)) as timer,
    ):
        setting = timer.setting | {"model": shape_name(args.model, args.layers)}
        for run in args.runs:
            print(json.dumps(setting | timer.time_run(run, args.repeats)), flush=True)


if __name__ == "__main__":
    main()
