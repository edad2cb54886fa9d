"""Predicts the most KV that a set of sequences will need, so that few must be preempted."""

import numpy as np

from sampler.scheduling.pages import PagePool
from sampler.scheduling.sequence import Sequence


class Forecast:
    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.share = 1.0
        """How much of `max_new_tokens` rollouts are expected to use; all, until some use less."""

    def note_ending(self, sequence: Sequence) -> None:
        if allowed := sequence.limit - len(sequence.prompt):
            self.share += 0.05 * (len(sequence.output) / allowed - self.share)

    def note_preemption(self) -> None:
        self.share = min(1.0, 1.2 * self.share + 0.01)

    def samples_that_fit(self, running: list[Sequence], newcomer: Sequence, wanted: int) -> int:
        """How many samples like `newcomer`, up to `wanted`, can join and share one prompt."""
        size, holders = self._pool.page_size, self._pool.holders

        def outlook(sequence: Sequence, sharers: int) -> tuple[float, float]:
            """Its part of the tokens held now, and the steps that it has left."""
            shared = len(sequence.prompt) // size * size
            held = sequence.length - shared + shared / sharers + size
            return held, self.share * (sequence.limit - sequence.length)

        others = [
            outlook(
                other, holders[other.pages[min(len(other.prompt) // size, len(other.pages)) - 1]]
            )
            for other in running
            if other is not newcomer
        ]
        while wanted:
            held, left = np.array(others + [outlook(newcomer, wanted)] * wanted).T
            # Just before each sequence ends, it and all that outlast it have grown by as much.
            order = np.argsort(-left)
            peaks = np.cumsum(held[order]) + left[order] * np.arange(1, len(order) + 1)
            if peaks.max() <= self._pool.count * size:
                break
            wanted = wanted * 3 // 4
        return wanted
