"""Hands groups to replicas, and takes back those that must move or be redone.

A rollout reaches its client only from here, and only when it has ended. So whatever happens to a
replica, none is lost and none comes twice. Everything runs on the event loop.
"""

import asyncio
import time
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from functools import partial
from itertools import takewhile

from sampler.fleet import balance
from sampler.fleet.replica import POLL_SECONDS, Replica, ReplicaLostError
from sampler.fleet.shipments import Shipment, shipments
from sampler.fleet.work import Group, Job, Result
from sampler.scheduling.requests import GroupRequest
from sampler.serving.service import explain
from sampler_protos.errors import SamplerError


class Dispatcher:
    def __init__(self, replicas: list[Replica]) -> None:
        self.frozen = False
        """While set, nothing is sent or moved."""
        self._replicas = replicas
        self._queued: OrderedDict[Job, deque[Group]] = OrderedDict()
        self._held: dict[Job, deque[Group]] | None = None
        self._sent: dict[Replica, dict[Group, None]] = {}
        """Oldest first."""
        self._shipments: dict[Job, set[Shipment]] = {}
        self._changed = asyncio.Event()

    @property
    def busy(self) -> bool:
        """Whether any job is unfinished, other than those held."""
        return bool(self._queued or self._sent)

    def submit(self, job: Job, groups: list[Group]) -> None:
        job.call.cancel_work = partial(self._cancel, job)
        (self._queued if self._held is None else self._held)[job] = deque(groups)
        self._changed.set()

    def hold(self) -> None:
        """Later jobs wait for `resume`."""
        self._held = self._held or {}

    def resume(self) -> None:
        self._queued.update(self._held or {})
        self._held, self.frozen = None, False
        self._changed.set()

    def abort(self) -> set[Job]:
        """Returns the jobs concerned. Each has ended once it is no longer `is_away`."""
        queues = {**self._queued, **(self._held or {})}
        jobs = {job for job in (*queues, *self._shipments) if job.aborted is None}
        for job in jobs:
            job.aborted = 0
        for job, queue in queues.items():
            self._unqueue(job)
            for group in queue:
                self._settle(group)
        for groups in self._sent.values():
            for group in groups:
                group.recall()
        return jobs

    def is_away(self, job: Job) -> bool:
        return job in self._shipments

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            self._dispatch()

    def rebalance(self) -> None:
        """Call when the replicas' statuses and speeds are fresh."""
        self._changed.set()
        if self._queued or self.frozen:
            return
        # Until a status has seen a group, it is unknown whether the group is waiting.
        seen = time.monotonic() - 2 * POLL_SECONDS
        engaged = {  # In a move, and so not as loaded as they seem.
            party
            for replica, groups in self._sent.items()
            for group in groups
            if group.destination
            for party in (replica, group.destination)
        }
        for giver, taker in balance.pairs([r for r in self._replicas if r.ready]):
            if giver in engaged or taker in engaged:
                continue
            groups = self._sent.get(giver, {})
            settled = takewhile(lambda group: group.sent_at < seen, reversed(groups))
            movable = (group for group in settled if isinstance(group.request, GroupRequest))
            for group in balance.to_move(giver, taker, movable):
                group.destination = taker
                group.recall()
                engaged |= {giver, taker}

    def _dispatch(self) -> None:
        ready = [replica for replica in self._replicas if replica.ready]
        while self._queued and not self.frozen:
            job, queue = next(iter(self._queued.items()))
            given: dict[Replica, list[Group]] = defaultdict(list)
            while queue and (replica := balance.choose(queue[0], ready)):
                group = queue.popleft()
                group.away, group.sent_at, group.destination = (
                    len(group.left),
                    time.monotonic(),
                    None,
                )
                replica.rollouts += group.away
                replica.tokens += group.away * group.share
                self._sent.setdefault(replica, {})[group] = None
                given[replica].append(group)
            for replica, groups in given.items():
                for shipment in shipments(job, groups):
                    self._shipments.setdefault(job, set()).add(shipment)
                    shipment.task = asyncio.create_task(self._carry(replica, shipment))
                    shipment.task.add_done_callback(partial(self._close, replica, shipment))
            if queue:
                return
            del self._queued[job]

    async def _carry(self, replica: Replica, shipment: Shipment) -> None:
        try:
            with suppress(ReplicaLostError):
                await replica.ask(shipment.run(replica, partial(self._receive, replica)))
                return
        except Exception as error:
            shipment.job.call.fail(SamplerError(*explain(error)))
        if not replica.alive:
            for group in shipment.unreturned.values():
                group.lost_on.add(replica)

    def _receive(self, replica: Replica, group: Group, result: Result) -> None:
        group.record(result)
        if group.destination and result.completion.finish_reason == "abort":
            replica.history.moved_rollouts += 1
        self._release(replica, group)

    def _close(self, replica: Replica, shipment: Shipment, _: object) -> None:
        job, shipment.task = shipment.job, None
        while shipment.unreturned:
            self._release(replica, shipment.unreturned.popitem()[1])
        self._shipments[job].remove(shipment)
        if not self._shipments[job]:
            del self._shipments[job]

    def _release(self, replica: Replica, group: Group) -> None:
        """Every sample that was sent comes back through here, with a result or without."""
        replica.rollouts -= 1
        replica.tokens -= group.share
        group.away -= 1
        self._changed.set()
        if not group.away:
            del self._sent[replica][group]
            if not self._sent[replica]:
                del self._sent[replica]
            group.recalls.clear()
            self._settle(group)

    def _settle(self, group: Group) -> None:
        """Ends what is left of a group that is on no replica, or puts it first in line."""
        job = group.job
        if not group.left or job.cancelled:
            return
        if job.aborted is not None:
            job.aborted += len(group.left)
            group.end("abort")
        elif len(group.lost_on) > 1:  # It may be what kills them.
            group.end("error", "two replicas in turn died or hung while running it")
        else:
            self._queued.setdefault(job, deque()).appendleft(group)
            self._queued.move_to_end(job, last=False)

    def _cancel(self, job: Job) -> None:
        job.cancelled = True
        self._unqueue(job)
        for shipment in self._shipments.get(job, ()):
            assert shipment.task
            shipment.task.cancel()

    def _unqueue(self, job: Job) -> None:
        self._queued.pop(job, None)
        (self._held or {}).pop(job, None)
