"""Who goes first. A sequence gets its priority when it arrives, and the lowest value wins.

Calls share the engine by fair queuing. A request's tag is the clock at its call's arrival, plus
the most tokens that the call's earlier requests can hold. The clock follows the admitted work.
So a new call takes turns with the rest of a large one, and every tag comes up in the end.
"""

from itertools import count

from sampler.scheduling.sequence import Priority, Sequence, SequenceStatus

_MUCH_SMALLER = 8
"""A call this many times smaller than the one in its way may overtake it."""


class Priorities:
    def __init__(self, max_running: int, kv_tokens: int) -> None:
        self._max_running, self._kv_tokens = max_running, kv_tokens
        self._clock, self._serials = 0, count()
        self._horizon = 0
        """The highest tag that a request has got."""
        self._overtakers: list[Sequence] = []

    def assign(self, call: list[Sequence]) -> None:
        """An episode's later turns keep the place of its first."""
        size = sum(sequence.max_length for sequence in call)
        tag, request, offset = self._clock, None, 0
        for sequence in call:
            if sequence.request is not request:
                tag, request = self._clock + offset, sequence.request
            offset += sequence.max_length
            if not sequence.continues:
                sequence.place = tag, next(self._serials)
            sequence.priority, sequence.call_size = (*sequence.place, next(self._serials)), size
        self._horizon = max(self._horizon, tag)

    def overtake(self, call: list[Sequence], first: Sequence, in_the_way: list[Sequence]) -> None:
        """Puts a small call right behind `first`. Such calls get half the engine at most."""
        if all(call[0].call_size * _MUCH_SMALLER > other.call_size for other in in_the_way):
            return
        lane = [each for each in self._overtakers if each.status is not SequenceStatus.FINISHED]
        lane += call
        tokens = sum(each.max_length for each in lane)
        if 2 * len(lane) <= self._max_running + 1 and 2 * tokens <= self._kv_tokens:
            self._overtakers = lane
            for sequence in call:
                behind_first = *first.priority[:2], next(self._serials)
                sequence.priority = min(sequence.priority, behind_first)

    def postponed(self, sequence: Sequence) -> Priority:
        """Behind every call so far, and behind all that have been postponed less often."""
        return self._horizon + sequence.next_turn, next(self._serials), next(self._serials)

    def note_start(self, sequence: Sequence, calls: int) -> None:
        self._clock = max(self._clock, sequence.priority[0]) + sequence.max_length // calls + 1
