"""Choose a device for each expert, from a routing trace and a speed profile."""

import argparse
import sys
from pathlib import Path

from sampler.placement import baselines, files
from sampler.placement.cost import overrun, step_time, within_noise
from sampler.placement.search import search


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--trace", type=Path, required=True, metavar="TRACE.npz", help="tokens per expert and step")
    add("--profile", type=Path, required=True, metavar="PROFILE.json", help="the devices' speeds")
    add("--out", type=Path, required=True, metavar="PLAN.json", help="where to write the plan")
    add("--seed", type=int, default=0, help="the same seed gives the same plan (default: 0)")
    add("--starts", type=int, help="starts per layer (default: 4 to 128, more for fewer experts)")
    add("--max-steps", type=int, default=256, help="steps to search on, at most (default: 256)")
    add("--start", type=Path, metavar="PLAN.json", help="the plan to improve on (default: linear)")
    add(
        "--move-microseconds",
        type=float,
        default=0.0,
        help="what moving one expert must save over the whole trace (default: 0)",
    )


def run(args: argparse.Namespace) -> int:
    files.check_output(args.out, args.trace, args.profile)
    trace, profile = files.read_trace(args.trace), files.read_profile(args.profile)
    start = files.read_plan(args.start) if args.start else baselines.linear(trace, profile)
    plan = search(
        trace,
        profile,
        seed=args.seed,
        starts=args.starts,
        max_steps=args.max_steps,
        start=start,
        move_microseconds=args.move_microseconds,
    )
    files.write_plan(args.out, plan)

    for warning in filter(None, [overrun(trace, profile, start, plan), within_noise(profile)]):
        print(warning, file=sys.stderr)
    before, after = (step_time(trace, profile, each) for each in (start, plan))
    moved = plan.device_of_expert != start.device_of_expert
    print(f"Wrote {args.out}: {moved.sum()} of {moved.size} experts differ from {start.source}.")
    print(f"Predicted MoE time per step on this trace: {_change(before.experts, after.experts)}.")
    if profile.rest:
        print(f"Predicted whole step: {_change(before.whole, after.whole)}.")
    if (equal := step_time(trace, profile, start, equal=True)) != before:
        print(f"Against equal shares of the sequences too: {_change(equal.whole, after.whole)}.")
    return 0


def _change(before: float, after: float) -> str:
    saving = 1 - after / before
    word = "less" if saving >= 0 else "more"
    return f"{before:.3f} ms -> {after:.3f} ms ({abs(saving):.1%} {word})"
