"""The flags of the subcommands that call a running server."""

import argparse
from pathlib import Path
from typing import Any

from sampler.serving.access import read_token


def add_connection_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("connection")
    group.add_argument("--address", default="127.0.0.1:50051", help="default: %(default)s")
    group.add_argument("--token-file", type=Path, help="default: the token in $MOE_SAMPLER_TOKEN")
    group.add_argument("--tls", action="store_true", help="trust the public authorities")
    group.add_argument("--tls-ca", type=Path, help="use TLS, and trust this PEM file")
    group.add_argument(
        "--connect-timeout", type=float, default=5, help="seconds (default: %(default)s)"
    )


def connection_options(args: argparse.Namespace) -> dict[str, Any]:
    """The flags as arguments of `SamplerClient`."""
    return {
        "address": args.address,
        "token": read_token(args.token_file),
        "tls": args.tls,
        "tls_ca": args.tls_ca,
        "connect_timeout": args.connect_timeout,
    }
