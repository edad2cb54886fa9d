"""Stop strings, found off the step loop's thread.

The engine runs on while we look, and its overshoot is trimmed. Whether a token ends a rollout
depends only on the few tokens up to it, so the result is the same whenever we happen to look.
"""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sampler.serving.text import Tokenizer

if TYPE_CHECKING:  # A fleet's front end writes replies without loading torch.
    from sampler.engine import Engine, Job

_POLL_SECONDS = 0.02
# Windows are converted with the GIL held, so a batch of them is kept to about a millisecond.
_BATCH_TOKENS = 32_768


class StopFinder:
    """The stop strings of one call. Two threads may search at once; they only repeat work."""

    def __init__(
        self, tokenizer: Tokenizer, strings: Sequence[str], resumed: Sequence[list[int]]
    ) -> None:
        self._tokenizer = tokenizer
        self._pattern = re.compile("|".join(re.escape(string) for string in strings))
        # A token is at least a byte. The margin is for decoders that strip a leading space.
        self._window = max(len(string.encode()) for string in strings) + 4
        self._resumed = resumed
        self._searched: dict[tuple[int, int], int] = {}

    def find(self, key: tuple[int, int], new_tokens: list[int]) -> int | None:
        """How many of a (prompt, sample)'s tokens it takes to complete a stop string."""
        searched = self._searched.get(key, 0)
        reach = self._window + 3
        before = self._resumed[key[0]][-reach:] + new_tokens[max(0, searched - reach) : searched]
        tokens = before + new_tokens[searched:]
        ends = range(len(before) + 1, len(tokens) + 1)
        step = _BATCH_TOKENS // self._window
        for first in range(0, len(ends), step):
            windows = [self._ending_at(tokens, end) for end in ends[first : first + step]]
            for text in self._tokenizer.decode(windows, special_tokens=True):
                if self._pattern.search(text):
                    self._searched[key] = searched
                    return searched + 1
                searched += 1
        self._searched[key] = searched
        return None

    def _ending_at(self, tokens: list[int], end: int) -> list[int]:
        start = max(0, end - self._window)
        # Starting inside a character would spoil a whole run of byte-fallback tokens.
        earliest = max(0, start - 3)
        while start > earliest and tokens[start] in self._tokenizer.tail_byte_ids:
            start -= 1
        return tokens[start:end]


class StopWatcher:
    """One thread that ends the samples, of any call, that have run into a stop string."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._watched: dict[StopFinder, Job] = {}
        self._has_work = threading.Event()
        threading.Thread(target=self._run, name="stop-strings", daemon=True).start()

    @contextmanager
    def watch(self, job: "Job", finder: StopFinder) -> Iterator[None]:
        self._watched[finder] = job
        self._has_work.set()
        try:
            yield
        finally:
            del self._watched[finder]

    def _run(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            while self._watched:
                copying = sum(self._look(*item) for item in self._watched.copy().items())
                # Copies grow with the rollouts. Looking less often keeps their share constant.
                time.sleep(max(_POLL_SECONDS, 30 * copying))

    def _look(self, finder: StopFinder, job: "Job") -> float:
        start = time.thread_time()
        unfinished = job.new_tokens()
        copying = time.thread_time() - start
        for key, tokens in unfinished.items():
            if finder.find(key, tokens) is not None:
                self._engine.stop(job, *key)
        return copying
