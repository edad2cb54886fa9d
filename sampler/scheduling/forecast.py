"""Predicts the most KV that a set of sequences will need, so that few must be preempted."""

import numpy as np

from sampler.cache.manager import KVCacheManager
from sampler.scheduling.sequence import Sequence


class Forecast:
    def __init__(self, kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        # A window starts and ends within a page, so it holds up to two more.
        self._bounds = np.array([kind.reach + 2 * kv_cache.page_size for kind in kv_cache.groups])
        self.share = 1.0
        """How much of `max_new_tokens` rollouts are expected to use; all, until some use less."""

    def note_ending(self, sequence: Sequence) -> None:
        if allowed := sequence.max_new_tokens:
            self.share += 0.05 * (len(sequence.output) / allowed - self.share)

    def note_preemption(self) -> None:
        self.share = min(1.0, 1.2 * self.share + 0.01)

    def samples_that_fit(self, running: list[Sequence], newcomer: Sequence, wanted: int) -> int:
        """How many samples like `newcomer`, up to `wanted`, can join and share one prompt."""
        kv_cache, size = self._kv_cache, self._kv_cache.page_size

        def outlook(sequence: Sequence, sharers: int) -> tuple[float, float]:
            """The tokens that it holds, shared ones counted in part, and the steps it has left."""
            shared = len(sequence.prompt) // size * size
            held = sequence.num_tokens - shared + shared / sharers + size
            return held, self.share * (sequence.max_length - sequence.num_tokens)

        others = [
            outlook(other, kv_cache.prompt_sharers(other.cache))
            for other in running
            if other is not newcomer
        ]
        while wanted:
            outlooks = np.array(others + [outlook(newcomer, wanted)] * wanted)
            held, left = outlooks[np.argsort(-outlooks[:, 1])].T
            # A group of layers whose window a sequence outgrows holds a fixed number of tokens.
            bounded = self._bounds < (held + left)[:, None]
            fixed, growing = bounded @ self._bounds, (~bounded).sum(axis=1)
            # Use peaks just before a sequence ends. By then it, and each that outlasts it, has
            # grown by `left`.
            peaks = np.cumsum(fixed + growing * held) + left * np.cumsum(growing)
            if peaks.max() <= kv_cache.total_tokens * len(self._bounds):
                break
            wanted = wanted * 3 // 4
        return wanted
