"""Recognises the next turn of an episode by its tokens, since the server keeps no session."""

from collections import OrderedDict, deque
from dataclasses import dataclass

from sampler.cache.manager import KVCacheManager
from sampler.scheduling.sequence import Sequence

_REMEMBERED = 8192
_MAX_KEEP_STEPS = 64
"""By then, keeping room for pages has cost about as much as computing them again."""


@dataclass(frozen=True, eq=False)
class Turn:
    length: int
    tail: list[int]
    """Its tokens after its last cached page."""
    place: tuple[int, int]
    last_step: int


class Episodes:
    def __init__(self, kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        self._ended: OrderedDict[bytes, deque[Turn]] = OrderedDict()
        """By the prefix hash of a turn's last cached page."""
        self._pauses: deque[int] = deque([_MAX_KEEP_STEPS // 4], maxlen=32)
        """Steps between the latest turns and those before them."""

    @property
    def keep_steps(self) -> int:
        """How long the pages of a turn that ends now are worth keeping for the next."""
        return max((pause for pause in self._pauses if pause < _MAX_KEEP_STEPS), default=0) + 2

    def note_end(self, sequence: Sequence, step: int) -> None:
        if not (hashes := sequence.cache.prefix_hashes):
            return
        length = len(sequence.prompt) + len(sequence.output)
        tail = sequence.cache.tokens(len(hashes) * self._kv_cache.page_size, length)
        turn = Turn(length, tail, sequence.place, step)
        self._ended.setdefault(hashes[-1], deque(maxlen=64)).append(turn)
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)

    def claim(self, sequence: Sequence, step: int) -> Turn | None:
        """The turn that this sequence's prompt continues, if any. Each is claimed once."""
        hashes = self._kv_cache.prompt_hashes(sequence.cache) if self._ended else []
        for prefix_hash in reversed(hashes):
            for turn in (turns := self._ended.get(prefix_hash, deque())):
                if sequence.prompt[turn.length - len(turn.tail) : turn.length] == turn.tail:
                    turns.remove(turn)
                    self._pauses.append(step - turn.last_step)
                    return turn
        return None
