"""How many rows a step spends on drafts, and on which: the most tokens per second.

Every sequence gets the same number of rows. Those whose guess is too unlikely become padding,
which costs the dense layers a row, but reaches no expert.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sampler.scheduling.plan import DraftResult

Floats = NDArray[np.float64]

CLASSES = 64
_THRESHOLDS = np.array([0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7])
_LEAST_GAIN = 1.03
"""The cost model is no more exact than this."""
_ROW_PENALTY = 1.007
"""The wider a sequence is, the fewer siblings fit a tile of attention and share its reads."""
_TRIAL_GUESSES = 128
"""If so many sequences in a row got no draft, guessing pauses."""
_FIRST_PAUSE, _LONGEST_PAUSE = 16, 256
"""In steps. Each pause in a row is twice as long as the last."""


@dataclass(frozen=True)
class StepCosts:
    """Measured at start-up for each size of CUDA graph, in seconds and without attention."""

    rows: list[int]
    padded: list[float]
    """With nothing but padding."""
    live: list[float]
    """With every row routed to random experts."""
    tile_rows: float = 16
    """Attention reads a sequence's KV once for each so many of its rows."""

    def kv_reads(self, width: NDArray[np.int64]) -> Floats:
        return np.ceil(width / self.tile_rows)

    def seconds(self, rows: NDArray[np.int64], live_rows: Floats) -> Floats:
        sizes, padded, live = np.array([self.rows, self.padded, self.live])
        graph = sizes[:-1].searchsorted(rows)
        total: Floats = padded[graph] + np.interp(live_rows, sizes, live - padded)
        return total


class DraftBudget:
    def __init__(self, most: int, costs: StepCosts | None) -> None:
        """Without `costs`, every guess gets a row, up to `most` a sequence."""
        self.most, self._costs = most, costs
        self._hits, self._tries = np.full(CLASSES, 0.1), np.ones(CLASSES)
        self._offers = np.zeros((2, 1 + most, len(_THRESHOLDS)))
        """For a recent sequence, by depth and threshold: live rows, and the hits to expect.
        Depth 0 is its own row, and stays 0."""
        self._seen = 0
        self._attention_seconds = 0.0
        """All that `costs` leaves out of a decode step, for each read of the KV."""
        self.start_afresh()

    @property
    def chances(self) -> Floats:
        chances: Floats = self._hits / self._tries
        return chances

    def start_afresh(self) -> None:
        """For new work, whose text may be easier to guess."""
        self._in_vain, self._pause, self._next_pause = 0, 0, _FIRST_PAUSE

    def guesses_next(self) -> bool:
        """Call once a step. Guessing takes no row, but takes the host's time."""
        self._pause = max(self._pause - 1, 0)
        return not self._pause

    def choose(self, sequences: int, max_width: int) -> tuple[int, float]:
        """Rows for each sequence, and the least chance of a hit that gets a draft one of them."""
        max_width = min(max_width, self.most + 1)
        if not self._costs:
            return max_width, 0.0
        drafts, hits = self._offers[:, :max_width].cumsum(1)
        widths = np.arange(1, max_width + 1)[:, None]
        seconds = self._costs.seconds(sequences * widths, sequences * (1 + drafts))
        seconds += self._attention_seconds * self._costs.kv_reads(widths)
        speeds = (1 + hits) / (seconds * _ROW_PENALTY ** (widths - 1))
        depth, threshold = divmod(int(speeds.argmax()), len(_THRESHOLDS))
        if speeds[depth, threshold] >= _LEAST_GAIN * speeds[0, 0]:
            self.start_afresh()
            return depth + 1, float(_THRESHOLDS[threshold])
        self._in_vain += min(max(sequences, 8), _TRIAL_GUESSES // 2)
        if self._in_vain >= _TRIAL_GUESSES:
            self._in_vain, self._pause = 0, self._next_pause
            self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
        return 1, 1.0

    def learn(self, result: DraftResult, width: int, only_decodes: bool) -> None:
        if not self._costs:
            return
        count, classes = len(result.live), result.classes
        depth = np.arange(classes.shape[1])
        tried = (depth < result.kept[:, None]) & (classes >= 0)
        self._tries += np.bincount(classes[tried], minlength=CLASSES)
        self._hits += np.bincount(classes[depth < result.hits[:, None]], minlength=CLASSES)
        fading = np.where(self._tries > 1024, 0.5, 1)
        self._hits, self._tries = self._hits * fading, self._tries * fading

        chances = np.append(self.chances, 0)[classes[:, : self.most]].cumprod(1)[:, :, None]
        live = chances >= _THRESHOLDS
        self._seen = min(self._seen, 256) + count
        weight = count / self._seen
        offers = self._offers[:, 1:]
        offers += weight * (np.array([live, live * chances]).sum(1) / count - offers)
        if only_decodes:
            modelled = self._costs.seconds(np.array(count * width), result.live.sum())
            reads = float(self._costs.kv_reads(np.array(width)))
            rest = max(result.seconds - float(modelled), 0) / reads
            self._attention_seconds += (rest - self._attention_seconds) / 8
