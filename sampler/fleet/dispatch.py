"""Hands groups to replicas, and takes back those that must move or be redone.

A rollout reaches its client only from here, and only when it has ended. So whatever happens to a
replica, none is lost and none comes twice. Everything runs on the event loop, and nothing waits.
"""

import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from sampler.api import Completion, EngineInfo, GroupRequest, Job, TokenDelta
from sampler.fleet import balance
from sampler.fleet.group import Group
from sampler.fleet.replica import POLL_SECONDS, Replica

_MAX_SUSPICION = 4
"""A group fails after two replicas crashed or hung on it, or four were killed or frozen."""


class Dispatcher:
    def __init__(self, replicas: list[Replica], info: EngineInfo) -> None:
        self.frozen = False
        """While set, nothing is sent or moved."""
        self._replicas, self._info = replicas, info
        self._jobs: dict[Job, dict[int, Group]] = {}
        """The unfinished groups, by request index."""
        self._queue: OrderedDict[Group, None] = OrderedDict()
        self._sent: dict[Group, tuple[Replica, Job]] = {}
        """Each group's replica and its job there, oldest first."""
        self._workload = balance.Workload()

    def submit(self, job: Job) -> None:
        groups = [Group(job, index, self._info) for index in range(len(job.requests))]
        # Longest first, so that the batch does not end with one long group running alone.
        for group in sorted(groups, key=lambda group: -group.sample_tokens):
            self._jobs.setdefault(job, {})[group.index] = group
            self._queue[group] = None
        self.dispatch()
        # A next turn does not queue here, since its KV would be evicted meanwhile.
        ready = self._ready()
        for group in groups:
            if group in self._queue and (home := balance.resume(group, ready, self._workload)):
                self._send(group, home, ready)

    def stop(self, job: Job, deltas: Sequence[TokenDelta]) -> None:
        """A sample that is between two replicas runs on, and its next delta stops it."""
        for delta in deltas:
            group = self._jobs.get(job, {}).get(delta.request_index)
            if group and delta.attempt == group.attempt and delta.sample_index in group.away:
                replica, own = self._sent[group]
                index = group.away[delta.sample_index]
                replica.engine.stop(own, [replace(delta, request_index=index)])

    def abort(self, jobs: Sequence[Job] | None = None, adapter: str | None = None) -> list[Group]:
        """Aborts these jobs, or all. Each group returned has ended once it has none unfinished."""
        chosen = [self._jobs.get(job, {}) for job in (self._jobs if jobs is None else jobs)]
        groups = [group for each in chosen for group in each.values() if group.aborted is None]
        groups = [group for group in groups if adapter in (None, group.request.adapter)]
        for group in groups:
            group.aborted = 0
            self._recall(group)
        return groups

    def cancel(self, job: Job) -> None:
        for group in list(self._jobs.get(job, {}).values()):
            group.unfinished.clear()
            self._take_back(group)
        self.dispatch()

    def reclaim(self, lost: Replica) -> None:
        """Takes back a lost replica's groups. They keep what they had when they were sent."""
        for group, (replica, own) in reversed(list(self._sent.items())):
            if replica is lost:
                group.attempt += 1
                if replica.engine.has_received(own):
                    group.suspicion += 2 if replica.failed_by_itself else 1
                self._take_back(group)
        self.dispatch()

    def dispatch(self) -> None:
        ready = self._ready()
        while self._queue:
            group = next(iter(self._queue))
            if not (replica := balance.choose(group, ready, self._workload)):
                break
            self._send(group, replica, ready)

    def resume(self) -> None:
        """Ends a pause, which emptied the caches. Unfinished groups fill them again."""
        for replica in self._replicas:
            replica.prefixes.clear()
        for group, (replica, _) in self._sent.items():
            replica.prefixes.add(group.prefix)
        self.frozen = False
        self.dispatch()

    def rebalance(self) -> None:
        """Call when the replicas' statuses and speeds are fresh."""
        self.dispatch()
        if self._queue or self.frozen:
            return
        # Until a status has seen a group, it is unknown whether the group is waiting.
        seen = time.monotonic() - 2 * POLL_SECONDS
        engaged = {  # In a move, and so not as loaded as they seem.
            party
            for group, (replica, _) in self._sent.items()
            if group.destination
            for party in (replica, group.destination)
        }
        for giver, taker in balance.pairs([r for r in self._replicas if r.ready]):
            if giver in engaged or taker in engaged:
                continue
            groups = (group for group in reversed(self._sent) if self._sent[group][0] is giver)
            settled = takewhile(lambda group: group.sent_at < seen, groups)
            movable = (group for group in settled if isinstance(group.request, GroupRequest))
            for group in balance.to_move(giver, taker, movable, self._workload):
                group.destination = taker
                self._recall(group)
                engaged |= {giver, taker}

    def _ready(self) -> list[Replica]:
        """Read it once for a decision: the control thread may find a replica stale at any time."""
        return [replica for replica in self._replicas if replica.ready and not self.frozen]

    def _send(self, group: Group, replica: Replica, ready: list[Replica]) -> None:
        del self._queue[group]
        on_deltas = partial(self._relay, group) if group.job.on_deltas else None
        drafts = any(each.history.totals["drafted_tokens"] for each in self._replicas)
        own = Job(group.depart(drafts), partial(self._receive, group), on_deltas)
        self._sent[group], group.destination = (replica, own), None
        group.sent_at, group.sent_at_step = time.monotonic(), replica.status.steps
        _load(replica, group, len(group.away))
        self._workload.note_start(group, replica, ready)
        replica.prefixes.add(group.prefix)
        replica.engine.submit(own)

    def _relay(self, group: Group, _: Job, deltas: list[TokenDelta]) -> None:
        if group.job.on_deltas:
            group.job.on_deltas(group.job, [group.relay(delta) for delta in deltas])

    def _receive(self, group: Group, _: Job, completions: list[Completion]) -> None:
        replica = self._sent[group][0]
        for completion in completions:
            if group.away.pop(completion.sample_index, None) is None:  # The bare prompt's.
                continue
            _load(replica, group, -1)
            tokens = group.record(completion).token_ids
            if group.destination and completion.finish_reason == "abort":
                replica.history.moved_rollouts += 1
            elif len(tokens) and isinstance(group.request, GroupRequest):
                replica.prefixes.add(group.prefix + tokens.tolist(), ended=True)
                self._workload.note_end(len(tokens), group.limit)
        if not group.away:
            self._take_back(group)
        self.dispatch()

    def _recall(self, group: Group) -> None:
        """Has the group's samples come back with what they have."""
        if sent := self._sent.get(group):
            sent[0].engine.abort_job(sent[1])
        else:
            self._take_back(group)

    def _take_back(self, group: Group) -> None:
        """Every group leaves its replica through here. It then ends, or is first in the queue."""
        if sent := self._sent.pop(group, None):
            sent[0].engine.cancel(sent[1])
            _load(sent[0], group, -len(group.away))
            group.away = {}
        if group.aborted is not None:
            group.aborted += len(group.unfinished)
            group.end("abort")
        elif group.suspicion >= _MAX_SUSPICION:
            group.end("error", "several replicas in turn died or hung while running it")
        self._queue[group] = None
        self._queue.move_to_end(group, last=False)
        if not group.unfinished:
            del self._queue[group], self._jobs[group.job][group.index]
            if not self._jobs[group.job]:
                del self._jobs[group.job]


def _load(replica: Replica, group: Group, samples: int) -> None:
    replica.rollouts += samples
    replica.tokens += samples * group.sample_tokens
