"""Stop strings, found in the engine's token deltas, off the step loop's thread.

The engine runs on while we look, and its overshoot is trimmed. Whether a token ends a rollout
depends only on the few tokens up to it, so the result is the same however late we look.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

from sampler.api import Completion, Job, JobRunner, TokenDelta
from sampler.frontend.tokenizer import Tokenizer

# Windows are converted with the GIL held, so a batch of them is kept to about a millisecond.
_BATCH_TOKENS = 32_768

OnDeltas = Callable[[Job, list[TokenDelta]], object]


class StopFinder:
    """The stop strings of one call. One thread may `feed` it while another calls `trim`."""

    def __init__(
        self, tokenizer: Tokenizer, strings: Sequence[str], resumed: Sequence[list[int]]
    ) -> None:
        """`resumed` has, for each prompt, its last tokens that count as new text."""
        self._tokenizer = tokenizer
        self._pattern = re.compile("|".join(re.escape(string) for string in strings))
        # A token is at least a byte. The margin is for decoders that strip a leading space.
        self._window = max(len(string.encode()) for string in strings) + 4
        self._resumed = resumed
        self._clean: dict[tuple[int, int], list[int]] = defaultdict(list)
        """For each sample, its leading tokens that are known to complete no stop string."""

    def feed(self, deltas: Sequence[TokenDelta]) -> list[TokenDelta]:
        """Returns those of the deltas that complete a stop string, or come after one."""
        stopping = []
        for delta in deltas:
            clean = self._clean[delta.request_index, delta.sample_index]
            del clean[delta.start :]
            if len(clean) == delta.start:
                clean += delta.token_ids[: self._find(delta.request_index, clean, delta.token_ids)]
            if len(clean) < delta.start + len(delta.token_ids):
                stopping.append(delta)
        return stopping

    def trim(self, completion: Completion) -> Completion:
        """Cuts what came after a stop string, whatever ended the sample in the end."""
        index, tokens = completion.request_index, completion.token_ids.tolist()
        clean = self._clean.pop((index, completion.sample_index), [])[:]
        if clean != tokens[: len(clean)]:  # They were of an attempt that was lost.
            clean = []
        end = len(clean) + self._find(index, clean, tokens[len(clean) :]) + 1
        if end > len(tokens):
            return completion
        arrays: dict[str, Any] = {name: array[:end] for name, array in completion.per_token.items()}
        return replace(completion, **arrays, finish_reason="stop", error="")

    def _find(self, index: int, clean: list[int], new: list[int]) -> int:
        """The index in `new` of the first token that completes a stop string, or its length."""
        reach = self._window + 3
        before = self._resumed[index][-reach:] + clean[-reach:]
        tokens, step = before + new, _BATCH_TOKENS // self._window
        for first in range(0, len(new), step):
            ends = range(len(before) + 1, len(tokens) + 1)[first : first + step]
            windows = [self._ending_at(tokens, end) for end in ends]
            for at, text in enumerate(self._tokenizer.decode(windows, special_tokens=True), first):
                if self._pattern.search(text):
                    return at
        return len(new)

    def _ending_at(self, tokens: list[int], end: int) -> list[int]:
        start = max(0, end - self._window)
        # Starting inside a character would spoil a whole run of byte-fallback tokens.
        earliest = max(0, start - 3)
        while start > earliest and tokens[start] in self._tokenizer.tail_byte_ids:
            start -= 1
        return tokens[start:end]


class StopWatcher:
    """One thread that ends the samples, of any call, that have run into a stop string."""

    def __init__(self, engine: JobRunner) -> None:
        self._engine = engine
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=self._run, name="stop strings", daemon=True).start()

    def put(
        self, finder: StopFinder, on_clean: OnDeltas | None, job: Job, deltas: list[TokenDelta]
    ) -> None:
        """`on_clean` gets the deltas that come before any stop string is complete."""
        self._inbox.put(partial(self._search, finder, on_clean, job, deltas))

    def _run(self) -> None:
        while True:
            self._inbox.get()()

    def _search(
        self, finder: StopFinder, on_clean: OnDeltas | None, job: Job, deltas: list[TokenDelta]
    ) -> None:
        if stopping := finder.feed(deltas):
            self._engine.stop(job, stopping)
        if on_clean:
            stopped = set(map(id, stopping))
            on_clean(job, [delta for delta in deltas if id(delta) not in stopped])
