"""Move a running server's experts to a new plan, or save the plan that it has."""

import argparse
from pathlib import Path

import numpy as np

from sampler.cli import placement_calls as calls
from sampler.cli.connect import add_connection_arguments
from sampler.placement import files
from sampler.placement.records import Plan
from sampler_protos.errors import invalid
from sampler_protos.v1 import placement_pb2 as pb


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--plan", type=Path, metavar="PLAN.json", help="the plan to move to")
    add("--save", type=Path, metavar="PLAN.json", help="where to write the plan that it has now")
    calls.add_replica_argument(parser, "all for --plan, and 0 for --save")
    add_connection_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not (args.plan or args.save):
        raise invalid("give --plan, --save or both")
    plan = files.read_plan(args.plan) if args.plan else None
    if args.save:
        files.check_output(args.save, *filter(None, [args.plan]))
    with calls.placement_service(args) as service:
        # Any replica's plan will do for checking the new one.
        request = pb.GetPlanRequest(replica=(args.replica or 0) if args.save else args.replica)
        live = service.GetPlan(request, timeout=calls.WAIT_SECONDS)
        ids = np.array(live.rank_of_expert, np.int64).reshape(live.layers, -1)
        if args.save:
            saved = Plan(device_of_expert=ids, num_devices=live.ranks, model=live.model)
            files.write_plan(args.save, saved)
            print(f"Wrote {args.save}.")
        if plan:
            layers, experts = ids.shape
            plan.check(layers=layers, experts=experts, devices=live.ranks, model=live.model)
            live.rank_of_expert[:] = plan.device_of_expert.ravel().tolist()
            if args.replica is not None:
                live.replica = args.replica
            reply = service.Move(live, timeout=calls.WAIT_SECONDS)
            print(f"Moved {reply.moved} experts in a pause of {reply.paused_seconds:.3f} s.")
    return 0
