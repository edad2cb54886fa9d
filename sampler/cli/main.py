"""Rollouts from Mixture-of-Experts models, for GRPO."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from sampler.cli.env import version
from sampler.errors import StartupError
from sampler.placement.records import PlacementError
from sampler.process import configure_logging
from sampler_protos.errors import SamplerError

# Each is a module here, with `add_arguments(parser)` and `run(args)`; its docstring is its help.
COMMANDS = [
    "serve",
    "generate",
    "status",
    "env",
    "tune",
    "trace",
    "profile",
    "place",
    "move",
    "report",
]


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(arguments)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        return 128 + signal.SIGPIPE


def _run(arguments: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="moe-sampler", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('moe-sampler')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"sampler.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)

    configure_logging()
    try:
        return int(args.run(args))
    except (StartupError, PlacementError, SamplerError) as error:
        print(f"moe-sampler {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
