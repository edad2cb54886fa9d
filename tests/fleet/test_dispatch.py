"""Decisions of the front end, against stand-ins for replicas that no real engine would be."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest

from sampler.fleet import balance
from sampler.fleet.dispatch import Dispatcher
from sampler.fleet.replica import History, Replica
from sampler.fleet.speed import Pace, relative_speeds
from sampler.fleet.work import Job
from sampler.scheduling.requests import GroupRequest
from sampler.serving.limits import QueueLimits
from sampler.serving.queue import CallQueue
from sampler_protos.channels import Endpoint, create_server
from sampler_protos.replica_pb2 import Introduction
from sampler_protos.v1 import sampler_pb2 as pb


@asynccontextmanager
async def stuck_server(runs):
    """It answers Status, and takes work, but never runs a step."""

    async def status(request, context):
        return pb.StatusResponse(kv_tokens=1000).SerializeToString()

    async def run(orders, context):
        runs.append(await anext(aiter(orders)))
        await asyncio.Future()

    server = create_server()
    for service, methods in {
        "moe_sampler.v1.Sampler": {"Status": grpc.unary_unary_rpc_method_handler(status)},
        "moe_sampler.internal.Replica": {"Run": grpc.stream_stream_rpc_method_handler(run)},
    }.items():
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield Endpoint(address=f"127.0.0.1:{port}")
    await server.stop(0)


def test_work_that_hangs_a_replica_is_redone_only_once():
    async def main():
        runs, facts = [], Introduction(seats=8, status={"kv_tokens": 1000})
        async with stuck_server(runs) as endpoint:
            timeouts = enumerate([1.5, 1.5, 60])
            replicas = [Replica(i, endpoint, facts, each, History()) for i, each in timeouts]
            dispatcher = Dispatcher(replicas)
            duties = [dispatcher.run(), *(replica.watch(lambda: False) for replica in replicas)]
            tasks = list(map(asyncio.create_task, duties))
            with CallQueue(QueueLimits()).admit([10], 2) as call:
                job = Job(
                    call=call,
                    requests=[GroupRequest(prompt=[5], seed=0, n=2)],
                    message=pb.GenerateRequest(prompts=[{}]),
                    texts=[None],
                    route_shape=(1, 1),
                )
                dispatcher.submit(job, job.groups(100))
                results = await asyncio.wait_for(call.take(), 60)
                assert await call.take() == []
            assert [replica.alive for replica in replicas] == [False, False, True]
            assert [replica.rollouts for replica in replicas] == [0, 0, 0]
            for task in tasks:
                task.cancel()
        assert len(runs) == 2 and runs[0] == runs[1]
        endings = [(r.completion.sample_index, r.completion.finish_reason) for r in results]
        assert endings == [(0, "error"), (1, "error")]

    asyncio.run(main())


def test_speed_does_not_depend_on_how_much_work_a_replica_had():
    fast, slow, unseen = Pace(), Pace(), Pace()
    # The fast one mostly ran large steps, and so ran fewer steps a second than the slow one.
    for pace, factor, sizes in (fast, 1, [256] * 9 + [4]), (slow, 1.5, [4] * 9 + [256]):
        for size in sizes:
            pace.record(500, 500 * size, 500 * factor * (1e-4 + 1e-5 * size))
    speeds = relative_speeds([fast, slow, unseen])
    assert speeds[0] / speeds[1] == pytest.approx(1.5, rel=0.01) and speeds[2] == 1


def replica(speed=1.0, rollouts=0, backlog=0, tokens=0, allowance=10_000, fixed=0):
    """A step takes as long as `fixed` tokens more than it has."""
    history = History()
    for size in range(1, 33):
        history.pace.record(1, size, 1e-4 * (fixed + size) / speed)
    return SimpleNamespace(**locals(), peak=32, facts=SimpleNamespace(seats=32))


def group():
    return SimpleNamespace(share=10, away=4, left=range(4), destination=None)


def test_groups_go_out_by_speed_until_seats_or_kv_run_out():
    def deal(count, *replicas):
        for _ in range(count):
            if chosen := balance.choose(group(), replicas):
                chosen.rollouts, chosen.tokens = chosen.rollouts + 4, chosen.tokens + 40
        return [each.rollouts // 4 for each in replicas]

    assert deal(10, replica(1.5), replica()) == [6, 4]
    assert deal(10, replica(1.5, allowance=80), replica()) == [2, 8]
    assert deal(100, replica(1.5), replica()) == [16, 16]


@pytest.mark.parametrize(
    ("giver", "taker", "groups"),
    [
        (replica(1, 4), replica(1.5), 1),  # The last straggler.
        (replica(1.5, 4), replica(1), 0),
        (replica(1, 4), replica(1.02), 0),  # Noise.
        (replica(1, 32), replica(1), 4),
        (replica(1, 8), replica(1.5, 12), 0),  # Steps cost by the token.
        (replica(1, 8, fixed=100), replica(1.5, 12, fixed=100), 2),  # They hardly do.
        (replica(1, 32), replica(1.5, 28), 0),  # Not running idle yet.
        (replica(1.5, 64, backlog=8), replica(1), 2),  # Only those that are waiting.
        (replica(1, 64, backlog=32), replica(1.5, 8, backlog=4), 0),  # Its KV is full.
    ],
)
def test_a_move_must_repay_itself(giver, taker, groups):
    sent = [group() for _ in range(giver.rollouts // 4)]
    assert len(list(balance.to_move(giver, taker, sent))) == groups
