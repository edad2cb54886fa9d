"""Print the status of a running server."""

import argparse
import json
from dataclasses import asdict

from sampler.cli.connect import add_connection_arguments, connection_options
from trainer_bridge import SamplerClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_connection_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with SamplerClient(**connection_options(args), wait_for_model=False) as client:
        status = asdict(client.status())
    rows = {name: value for name, value in status.items() if name not in ("replicas", "adapters")}
    rows |= {f"adapter {name}": f"version {number}" for name, number in status["adapters"].items()}
    for index, replica in enumerate(status["replicas"]):
        replica = replica | {"speed": round(replica["speed"], 2)}
        rows[f"replica {index}"] = ", ".join(f"{name} {value}" for name, value in replica.items())
    lines = (f"{name:<18} {value}" for name, value in rows.items())
    print(json.dumps(status) if args.json else "\n".join(lines))
    return 0
