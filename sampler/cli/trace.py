"""Record how many tokens each expert gets in each step of a running server."""

import argparse
import threading
from pathlib import Path

import numpy as np

from sampler.cli import placement_calls as calls
from sampler.cli.connect import add_connection_arguments, connection_options
from sampler.placement import files
from sampler.placement.records import Trace
from sampler_protos.v1 import placement_pb2 as pb
from trainer_bridge import SamplerClient
from trainer_bridge.progress import progress

_POLL_SECONDS = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="TRACE.npz", help="where to write the trace")
    add("--steps", type=calls.count, default=256, help="to record (default: 256)")
    add("--seconds", type=calls.seconds, default=60, help="to wait for them (default: 60)")
    add("--max-tokens", type=calls.count, help="leave out larger steps, such as prefill")
    calls.add_replica_argument(parser, "whichever has its steps first")
    add_connection_arguments(parser)


def run(args: argparse.Namespace) -> int:
    request = pb.TraceRequest(
        steps=args.steps, seconds=args.seconds, max_tokens=args.max_tokens, replica=args.replica
    )
    files.check_output(args.out)
    with (
        calls.placement_service(args) as service,
        SamplerClient(**connection_options(args)) as client,
        progress("Steps", args.steps) as show,
    ):
        # The bar counts every step, and so runs ahead on a fleet or with --max-tokens.
        first, ended = client.status().steps, threading.Event()
        call = service.Trace.future(request, timeout=args.seconds + calls.WAIT_SECONDS)
        call.add_done_callback(lambda _: ended.set())
        while not ended.wait(_POLL_SECONDS):
            show(client.status().steps - first)
        reply = call.result()
    counts = np.frombuffer(reply.counts, "<i4").reshape(-1, reply.layers, reply.experts)
    files.write_trace(args.out, Trace(counts=counts.astype(np.int64), model=reply.model))
    print(f"Wrote {args.out}: {len(counts)} of {args.steps} steps.")
    return 0
