"""Which replica gets a group, and which groups should move."""

from collections.abc import Iterable, Iterator, Sequence

from sampler.fleet.group import Group
from sampler.fleet.replica import Replica

_MARGIN = 1.1
"""Differences below this may be noise, and do not repay a move."""


def choose(group: Group, replicas: Sequence[Replica]) -> Replica | None:
    """Of those with room, the one that would be done soonest.

    A replica holds twice as many rollouts as it can run, so that it never waits for the network.
    The rest stay here until it is clear who needs them.
    """
    if group.destination in replicas:
        return group.destination
    size = group.sample_tokens * len(group.unfinished)
    return min(
        (r for r in replicas if r.rollouts < 2 * r.info.max_running and r.tokens < r.token_budget),
        key=lambda replica: (replica.tokens + size) / replica.speed,
        default=None,
    )


def pairs(replicas: Sequence[Replica]) -> Iterator[tuple[Replica, Replica]]:
    """Givers and takers: the busiest with the idlest and so on, then the same by speed."""
    half = len(replicas) // 2
    by_load = sorted(replicas, key=lambda r: (r.rollouts / r.speed, -r.speed))
    yield from zip(by_load[::-1][:half], by_load, strict=False)
    by_speed = sorted(replicas, key=lambda replica: -replica.speed)
    yield from zip([r for r in by_speed[::-1] if r.rollouts][:half], by_speed, strict=False)


def to_move(giver: Replica, taker: Replica, newest_first: Iterable[Group]) -> Iterator[Group]:
    """A waiting group moves for free. A running one must be prefilled again, so it moves only to
    a replica that is running idle: an empty one as fast, or a faster one that is half empty.
    """
    if taker.backlog:
        return
    empty = not taker.rollouts and _MARGIN * taker.speed > giver.speed
    faster = taker.speed > _MARGIN * giver.speed and taker.rollouts <= taker.peak / 2
    moved, room = 0, taker.token_budget - taker.tokens
    for group in newest_first:
        had, taken = giver.rollouts - moved, taker.rollouts + moved + len(group.away)
        fits = room > 0 and (taken <= taker.info.max_running or taken == len(group.away))
        evens = _MARGIN * taken / taker.speed < had / giver.speed
        # Small steps all take about as long, so a batch's tail is best off on the fastest.
        there, here = (
            taker.history.step_times.step_seconds(taken),
            giver.history.step_times.step_seconds(had),
        )
        hastens = _MARGIN * there < here
        if not (fits and ((evens and (empty or moved < giver.backlog)) or (faster and hastens))):
            return
        yield group
        moved += len(group.away)
        room -= group.sample_tokens * len(group.away)
