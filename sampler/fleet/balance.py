"""Which replica gets a group, and which groups should move.

Times are NaN until a replica has been timed. Only the loads decide then.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from sampler.fleet.group import Group
from sampler.fleet.replica import Replica

_MARGIN = 1.1
"""Differences below this may be noise, and do not repay a move."""
_SLACK = 16
"""For its prefixes' sake, a replica may hold this many rollouts beyond its share, or a quarter."""
_REPAY = 2
"""A prefill is certain and its gain is a guess, so the gain must be this many times larger."""
_REPEATS = 0.03
"""Episodes that merely even out the load may add this share to the prompt tokens computed."""


class Workload:
    """How long rollouts turn out to be, and how much of their prompts the fleet repeats."""

    def __init__(self) -> None:
        self._share, self._count = 1.0, 0
        self.spare_tokens = 0.0
        """What episodes may still compute again just to even out the load."""

    def note_start(self, group: Group, replica: Replica, replicas: Sequence[Replica]) -> None:
        best = max(group.match(each) for each in replicas)
        group.continues |= best.continues
        new, repeated = len(group.prefix) - best.tokens, best.tokens - group.match(replica).tokens
        self.spare_tokens = max(self.spare_tokens + _REPEATS * new - repeated, 0)

    def note_end(self, tokens: int, limit: int) -> None:
        self._count = min(self._count + 1, 100)
        self._share += (tokens / limit - self._share) / self._count

    def expected_length(self, group: Group) -> float:
        """It should use as much of its limit as recent rollouts did."""
        return group.limit * self._share


def choose(group: Group, replicas: Sequence[Replica], workload: Workload) -> Replica | None:
    """None while no replica has room: the group stays here until it is clear who needs it."""
    if group.destination in replicas:
        return group.destination
    with_room = [replica for replica in replicas if replica.has_room]
    return _best(group, replicas, with_room, workload) if with_room else None


def resume(group: Group, replicas: Sequence[Replica], workload: Workload) -> Replica | None:
    """The replica on which the group's last turn ended, with room or not, if it should go there."""
    homes = [replica for replica in replicas if group.match(replica).continues]
    return best if homes and (best := _best(group, replicas, replicas, workload)) in homes else None


def _best(
    group: Group, replicas: Sequence[Replica], others: Sequence[Replica], workload: Workload
) -> Replica:
    """The one with most of its prefix, unless that is crowded and the wait outweighs a prefill.

    Otherwise the one of `others` that would be done soonest.
    """
    size = group.sample_tokens * len(group.unfinished)

    def done(replica: Replica) -> float:
        return (replica.tokens + size) / replica.speed

    other, cached = min(others, key=done), {r: group.match(r).tokens for r in replicas}
    for home in sorted(replicas, key=lambda replica: (-cached[replica], done(replica))):
        if (missing := cached[home] - cached[other]) <= 0:
            break
        excess = _excess(home, other)
        if excess < max(min(_SLACK, home.info.max_running), home.rollouts / 4):
            return home
        rationed = group.match(home).continues and _evens_only(home, other)
        if rationed and missing > workload.spare_tokens:
            return home
        if _wait(home, excess, workload.expected_length(group)) < _price(missing, home, other):
            return home
    return other


def _evens_only(giver: Replica, taker: Replica) -> bool:
    """Nothing waits on the giver, it is not far beyond its share, as it is after another's restart,
    and the taker is no faster than shorter contexts can explain.
    """
    lead = min(taker.speed / giver.speed, taker.history.usual_speed / giver.history.usual_speed)
    alike = lead < _MARGIN**2
    return alike and not giver.backlog and _excess(giver, taker) < 2 * _SLACK


def _excess(replica: Replica, other: Replica) -> float:
    """The rollouts that it holds beyond what would load it as much as the other."""
    return replica.rollouts - other.rollouts * replica.speed / other.speed


def _wait(replica: Replica, ahead: float, length: float) -> float:
    """The seconds that it needs for so many rollouts of this length."""
    running = max(replica.status.running, 1)
    steps = ahead / running * length / replica.tokens_per_step
    return steps * replica.history.step_times.step_seconds(running)


def _price(tokens: float, giver: Replica, taker: Replica) -> float:
    """The seconds that rollouts must save, in all, to repay a prefill that holds up the taker."""
    each = min(r.history.step_times.prefill_seconds * r.speed for r in (giver, taker)) / taker.speed
    return _REPAY * tokens * each * (1 + taker.status.running)


def pairs(replicas: Sequence[Replica]) -> Iterator[tuple[Replica, Replica]]:
    """Givers and takers: the busiest with the idlest and so on, then the same by speed."""
    half = len(replicas) // 2
    by_load = sorted(replicas, key=lambda r: (r.rollouts / r.speed, -r.speed))
    yield from zip(by_load[::-1][:half], by_load, strict=False)
    by_speed = sorted(replicas, key=lambda replica: -replica.speed)
    yield from zip([r for r in by_speed[::-1] if r.rollouts][:half], by_speed, strict=False)


def to_move(
    giver: Replica, taker: Replica, newest_first: Iterable[Group], workload: Workload
) -> Iterator[Group]:
    """A waiting group moves to a replica with a free place. A running one moves only to a replica
    that is running idle: an empty one as fast, or a faster one that is half empty.

    Either must gain more than the prefill there costs.
    """
    empty = not taker.rollouts and _MARGIN * taker.speed > giver.speed
    faster = taker.speed > _MARGIN * giver.speed and taker.rollouts <= taker.peak / 2
    if taker.backlog or not (giver.backlog or empty or faster):
        return

    def age(group: Group) -> float:
        """The tokens that it has generated there. Too many, if it had to wait first."""
        return min((giver.status.steps - group.sent_at_step) * giver.tokens_per_step, group.limit)

    def missing(group: Group) -> int:
        return len(group.prefix) - group.match(taker).tokens

    def prefill(group: Group) -> float:
        return missing(group) + group.kept_tokens + age(group) * len(group.away)

    moved, room = 0, taker.token_budget - taker.tokens
    spare = workload.spare_tokens if _evens_only(giver, taker) else math.inf
    for group in newest_first if giver.backlog else sorted(newest_first, key=prefill):
        size = len(group.away)
        had, taken = giver.rollouts - moved, taker.rollouts + moved + size
        fits = room > 0 and (taken <= taker.info.max_running or taken == size)
        evens = _MARGIN * taken / taker.speed < had / giver.speed
        # Small steps all take about as long, so a batch's tail is best off on the fastest.
        there, here = (
            taker.history.step_times.step_seconds(taken),
            giver.history.step_times.step_seconds(had),
        )
        hastens = _MARGIN * there < here
        if not (fits and ((evens and (empty or moved < giver.backlog)) or (faster and hastens))):
            return
        if moved < giver.backlog:
            gain = _wait(giver, giver.backlog - moved, workload.expected_length(group))
            cost = _price(missing(group), giver, taker)
        else:
            # One that has outlasted most others is likely to go on for as long again.
            left = max(workload.expected_length(group), age(group))
            left = min(left, max(group.limit - age(group), group.limit / 4))
            gain = (here - there) * left / giver.tokens_per_step
            cost = _price(prefill(group), giver, taker)
        if gain * size < cost or (group.continues and prefill(group) > spare):
            continue
        yield group
        spare -= prefill(group)
        moved += size
        room -= group.sample_tokens * size
