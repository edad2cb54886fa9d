"""Times recorded rollouts through gRPC, with routes: random weights and replayed text.

    python -m benchmarks.recorded MODEL_FOLDER WORK... [--layers N] [--engine vllm] [FLAGS]

MODEL_FOLDER needs only a config.json. FLAGS go to `serve`. Each WORK is a file of recordings or
the name of a workload, and prints one JSON line. They run in turn on one server.
"""

import argparse
import json
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks import recordings, workloads
from benchmarks.recordings import Recording
from benchmarks.shapes import shape_name, shortened
from benchmarks.vllm_rollout import MAX_RUNNING, VllmTimer

if TYPE_CHECKING:
    from benchmarks.timing import SamplerTimer

_OTHER_PROCESSES = "--replicas", "--expert-parallel", "--ray-address"
_VLLM_FLAGS = argparse.ArgumentParser("--engine vllm", add_help=False, allow_abbrev=False)
_VLLM_FLAGS.add_argument("--expert-dtype", choices=["fp8"])
_VLLM_FLAGS.add_argument("--max-running", type=int, default=MAX_RUNNING)


def _timer(
    engine: str, folder: str, flags: list[str], work: list[Recording | workloads.Run]
) -> "AbstractContextManager[SamplerTimer | VllmTimer]":
    longest = max(each.longest for each in work)
    if engine == "vllm":
        given = _VLLM_FLAGS.parse_args(flags)
        fp8 = given.expert_dtype == "fp8"
        return nullcontext(VllmTimer(folder, longest, fp8=fp8, max_running=given.max_running))
    from benchmarks.timing import sampler_timer  # vLLM's environment may lack its dependencies.

    return sampler_timer(folder, flags, longest, [w for w in work if isinstance(w, Recording)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "work", nargs="+", help=f".jsonl.gz, Parquet from save_rollouts, or {workloads.RUN_HELP}"
    )
    parser.add_argument("--engine", choices=["moe-sampler", "vllm"], default="moe-sampler")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--repeats", type=int, default=1, help="of each named workload")
    parser.add_argument(
        "--max-new-tokens",
        type=int,
        help="of a file's calls (default: its longest reply, rounded up to a power of two)",
    )
    args, flags = parser.parse_known_args()
    if args.engine == "vllm" and (others := _VLLM_FLAGS.parse_known_args(flags)[1]):
        parser.error(
            f"{others[0]}: vLLM takes no flags of `serve` but --expert-dtype fp8 and --max-running"
        )
    for flag in flags:
        if flag.partition("=")[0] in _OTHER_PROCESSES:
            parser.error(f"{flag} is not supported: text is replayed in one process only")
    if args.repeats < 1 or (args.max_new_tokens is not None and args.max_new_tokens < 1):
        parser.error("--repeats and --max-new-tokens must be at least 1")

    vocab_size = json.loads((args.model / "config.json").read_bytes())["vocab_size"]
    work: list[Recording | workloads.Run] = []
    seeds = count()
    for name in args.work:
        try:
            if name.partition("@")[0] in workloads.WORKLOADS:
                work.append(workloads.run(name))
            else:
                work.append(recordings.load(Path(name), vocab_size, args.max_new_tokens, seeds))
        except (OSError, EOFError, ValueError) as error:
            parser.error(f"cannot replay {name}: {error}")

    with (
        shortened(args.model, args.layers) as folder,
        _timer(args.engine, folder, flags, work) as timer,
    ):
        setting = timer.setting | {"model": shape_name(args.model, args.layers)}
        for each in work:
            if isinstance(each, Recording):
                result = timer.time_recording(each)
            else:
                result = timer.time_run(each, args.repeats)
            print(json.dumps(setting | result), flush=True)


if __name__ == "__main__":
    main()
