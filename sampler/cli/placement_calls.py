"""What `trace`, `profile` and `move` share: a server's Placement service."""

import argparse
from collections.abc import Iterator
from contextlib import closing, contextmanager

import grpc

from sampler.cli.connect import connection_options
from sampler_protos.errors import SamplerError, sampler_errors
from sampler_protos.v1.placement_pb2_grpc import PlacementStub
from trainer_bridge.connection import connection

WAIT_SECONDS = 1800
"""The deadline of a placement call. It is long, as the call may queue behind a weight update."""


@contextmanager
def placement_service(args: argparse.Namespace) -> Iterator[PlacementStub]:
    """Waits for a server that is loading. Every failure in the block becomes a SamplerError."""
    with closing(connection(**connection_options(args))) as server:
        server.wait_until_ready()
        try:
            with sampler_errors():
                yield PlacementStub(server.channel)
        except SamplerError as error:
            if error.code != grpc.StatusCode.UNIMPLEMENTED:
                raise
            raise SamplerError(error.code, "this fleet is too old for the command") from None


def add_replica_argument(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--replica", type=_index, help=f"of a fleet (default: {default})")


def _index(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text}")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most a day, not {text}")
    return float(text)
