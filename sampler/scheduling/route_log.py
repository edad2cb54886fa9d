"""The experts of every token in the KV pool, stored by slot so that shared pages share them."""

import numpy as np

from sampler.scheduling.plan import StepPlan
from sampler.scheduling.requests import ExpertIds
from sampler.scheduling.sequence import Routes, Sequence


class RouteLog:
    def __init__(self, pages: int, page_size: int, layers: int, top_k: int, experts: int) -> None:
        dtype = np.uint8 if experts <= 256 else np.int16  # As they will travel.
        self._by_slot: ExpertIds = np.empty((pages * page_size, layers, top_k), dtype)
        self._by_page = self._by_slot.reshape(pages, page_size, layers, top_k)
        self._page_size = page_size
        self.no_routes = self._by_slot[:0].copy()

    def write(self, plan: StepPlan, routes: Routes) -> None:
        self._by_slot[plan.slots] = routes
        for source, target in plan.page_copies:
            self._by_page[target] = self._by_page[source]

    def save(self, sequence: Sequence) -> None:
        """Copy the rows behind the sequence's new tokens into its record, before its pages go.

        Rows saved earlier stand, even if newer weights have since routed those tokens otherwise.
        """
        if not sequence.wants_routes:
            return
        first = 0 if sequence.scoring else len(sequence.prompt) - 1
        if sequence.prefill.routes is None:
            sequence.prefill.routes = self._read(sequence, 0, first)
        saved = sum(map(len, sequence.routes))
        if saved < len(sequence.output):
            sequence.routes.append(
                self._read(sequence, first + saved, first + len(sequence.output))
            )

    def _read(self, sequence: Sequence, start: int, end: int) -> ExpertIds:
        index, offset = np.divmod(np.arange(start, end), self._page_size)
        slots = np.array(sequence.pages, np.int64)[index] * self._page_size + offset
        return self._by_slot.take(slots, axis=0)
