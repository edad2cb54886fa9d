"""Explain a placement plan in one self-contained HTML page."""

import argparse
from pathlib import Path

from sampler.placement import baselines, files
from sampler.placement.report import render


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--trace", type=Path, required=True, metavar="TRACE.npz", help="tokens per expert and step")
    add("--profile", type=Path, required=True, metavar="PROFILE.json", help="the devices' speeds")
    add("--plan", type=Path, required=True, metavar="PLAN.json", help="the plan to explain")
    add("--before", type=Path, metavar="PLAN.json", help="the plan to compare (default: linear)")
    add("--out", type=Path, required=True, metavar="REPORT.html", help="where to write the page")


def run(args: argparse.Namespace) -> int:
    files.check_output(args.out, args.trace, args.profile, args.plan, args.before or args.plan)
    trace, profile = files.read_trace(args.trace), files.read_profile(args.profile)
    before = files.read_plan(args.before) if args.before else baselines.linear(trace, profile)
    page = render(trace, profile, before, files.read_plan(args.plan))
    files.write_whole(args.out, page.encode(errors="replace"))
    print(f"Wrote {args.out}")
    return 0
