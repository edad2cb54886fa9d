"""Which replica gets a group, and which groups should move."""

from collections.abc import Iterable, Iterator, Sequence

from sampler.fleet.replica import Replica
from sampler.fleet.work import Group

_MARGIN = 1.1
"""Differences below this may be noise, and do not repay a move."""


def choose(group: Group, replicas: Sequence[Replica]) -> Replica | None:
    """Of those with room, the one that would be done soonest.

    A replica holds twice as many rollouts as it has seats, so that no seat waits for the network.
    The rest stay here until it is clear who needs them.
    """
    if group.destination in replicas:
        return group.destination
    size = group.share * len(group.left)
    return min(
        (r for r in replicas if r.rollouts < 2 * r.facts.seats and r.tokens < r.allowance),
        key=lambda replica: (replica.tokens + size) / replica.speed,
        default=None,
    )


def pairs(replicas: Sequence[Replica]) -> Iterator[tuple[Replica, Replica]]:
    """The busiest with the idlest, and so on inwards."""
    ranked = sorted(replicas, key=lambda replica: (_load(replica), -replica.speed))
    for taker, giver in zip(ranked[: len(ranked) // 2], reversed(ranked), strict=False):
        yield giver, taker


def to_move(giver: Replica, taker: Replica, newest_first: Iterable[Group]) -> Iterator[Group]:
    """A waiting group moves for free. A running one must be prefilled again, so it moves only to
    a replica that is running idle: a faster one with half the load, or an empty one as fast.
    """
    if taker.backlog:
        return
    faster = taker.speed > _MARGIN * giver.speed and _load(taker) <= _load(giver) / 2
    idle = not taker.rollouts and _MARGIN * taker.speed > giver.speed
    moved, room = 0, taker.allowance - taker.tokens
    for group in newest_first:
        taken = taker.rollouts + moved + group.away
        fits = room > 0 and (taken <= taker.facts.seats or taken == group.away)
        helps = _MARGIN * taken / taker.speed < (giver.rollouts - moved) / giver.speed
        if not (fits and helps and (moved < giver.backlog or faster or idle)):
            return
        yield group
        moved += group.away
        room -= group.share * group.away


def _load(replica: Replica) -> float:
    return replica.rollouts / replica.speed
