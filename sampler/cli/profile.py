"""Time each rank's experts, and the rest of a step, on a running server. Generation pauses."""

import argparse
from pathlib import Path

import numpy as np

from sampler.cli import placement_calls as calls
from sampler.cli.connect import add_connection_arguments
from sampler.placement import files
from sampler.placement.cost import spread
from sampler.placement.records import Device, Profile, Rest
from sampler_protos.v1 import placement_pb2 as pb

_REPEATS = 4
"""Separate timings. Their median outlasts one that was disturbed, and their spread is the noise."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="PROFILE.json", help="where to write it")
    add("--tokens", type=calls.count, default=256, help="in a usual step (default: 256)")
    add(
        "--max-experts",
        type=calls.count,
        help="that a plan may give one rank, per layer (default: the room that the rank has)",
    )
    add(
        "--context",
        type=calls.count,
        help="tokens of a usual sequence (default: the mean of those that are running, or 1024)",
    )
    add("--seconds", type=calls.seconds, default=2, help="to spend on timing (default: 2)")
    calls.add_replica_argument(parser, "0")
    add_connection_arguments(parser)


def run(args: argparse.Namespace) -> int:
    request = pb.ProfileRequest(
        tokens=args.tokens,
        max_experts=args.max_experts,
        seconds=args.seconds / _REPEATS,
        replica=args.replica,
        context=args.context,
    )
    files.check_output(args.out)
    with calls.placement_service(args) as service:
        replies = [service.Profile(request, timeout=calls.WAIT_SECONDS) for _ in range(_REPEATS)]
    reply = replies[-1]
    times = np.array([[list(d.microseconds) for d in each.devices] for each in replies])
    devices = tuple(
        Device(name=d.name, max_experts=d.max_experts, microseconds=tuple(curve.tolist()))
        for d, curve in zip(reply.devices, np.median(times, axis=0), strict=True)
    )
    noise = max(spread(curves) for curves in times.swapaxes(0, 1))
    rest = _median([each.rest for each in replies]) if reply.HasField("rest") else None
    profile = Profile(
        tile=reply.tile,
        load=tuple(reply.load),
        devices=devices,
        model=reply.model,
        noise=noise,
        rest=rest,
    )
    files.write_profile(args.out, profile)
    print(f"Wrote {args.out}: tile {profile.tile}, loads up to {profile.load[-1]}.")
    for device in devices:
        print(f"{device.name}: {device.microseconds[-1]:.0f} microseconds at the largest load")
    if rest:
        print(
            f"The rest of a step: {rest.microseconds:.0f} microseconds, with "
            f"{', '.join(map(str, rest.sequences))} sequences of {rest.context} tokens."
        )
    else:
        print("This server is too old to time the rest of a step.")
    print(f"Repeated timings differ by up to {noise:.1%}.")
    if len(devices) > 1:
        print(f"Moving one expert takes {reply.move_microseconds:.0f} microseconds.")
    return 0


def _median(rests: list[pb.ProfileResponse.Rest]) -> Rest:
    """With the shares that the server has now."""
    return Rest(
        context=rests[-1].context,
        sequences=tuple(rests[-1].sequences),
        microseconds=float(np.median([each.microseconds for each in rests])),
        equal_microseconds=float(np.median([each.equal_microseconds for each in rests])),
    )
