"""The host's part in speculative decoding.

A step is planned as if it had no drafts and the last one had accepted none, and is then widened.
The device moves each sequence on by what the last step did accept, and fills in the drafts.
"""

from dataclasses import replace
from itertools import chain

import numpy as np

from sampler.cache.manager import KVCacheManager
from sampler.scheduling.draft_budget import DraftBudget
from sampler.scheduling.history import CONTEXT, History, last_tokens
from sampler.scheduling.plan import DraftPlan, Step, StepPlan, StepResult, draw_keys
from sampler.scheduling.sequence import DRAW_SETTINGS, Sequence

MAX_DRAFTS, AUTO_DRAFTS = 15, 7
NO_DRAW = 2**31 - 1


class Drafts:
    def __init__(self, budget: DraftBudget, kv_cache: KVCacheManager, max_draws: int) -> None:
        self.history, self._budget = History(), budget
        self._kv_cache, self._max_draws = kv_cache, max_draws
        self._guessing = False
        self._last_width, self._last_first_draw = 1, NO_DRAW

    def begin_step(self, number: int) -> int:
        """How many positions beyond its next one a sequence may reach in this step."""
        self.history.forget_idle(number)
        self._guessing = self._budget.guesses_next() or self._last_width > 1
        return 2 * self._budget.most * self._guessing

    def decode(self, step: Step, sequences: list[Sequence], free_rows: int) -> None:
        """Completes and seals the step. `free_rows` is what one row for each leaves."""
        count, first_row, first_draw = len(sequences), len(step.tokens), len(step.drawing)
        slack, first_drafted = self._last_width - 1, self._last_first_draw
        self._last_width, self._last_first_draw = 1, NO_DRAW
        spare = max(min(free_rows, self._max_draws - first_draw - count), 0)
        if not (sequences or step.tokens):
            self._budget.start_afresh()
        if not (self._guessing and sequences and (slack or spare >= count)):
            return step.decode(sequences, self._kv_cache)
        width, threshold = self._budget.choose(count, 1 + spare // count)
        self._last_width, self._last_first_draw = width, first_draw
        step.decode(sequences, self._kv_cache, width)

        plan, reach = step.plan, slack + width
        starts, tokens = plan.starts[-count:], plan.tokens[-count:]
        previous = np.where(tokens < 0, ~tokens, -1)
        limits = np.array([sequence.max_length - 1 for sequence in sequences], np.int32)
        rooms = np.minimum(limits - starts, reach)
        ahead = starts[:, None] + np.minimum(np.arange(reach, dtype=np.int32), rooms[:, None] - 1)
        settings = np.frombuffer(b"".join([s.draw_settings for s in sequences]), DRAW_SETTINGS)
        tails = [last_tokens(s, len(s.prompt) + len(s.output)) for s in sequences]
        drafts = DraftPlan(
            width=width,
            first_row=first_row,
            first_draw=first_draw,
            first_drafted=first_drafted,
            chances=np.append(self._budget.chances, threshold).astype(np.float32),
            previous=previous,
            tails=np.fromiter(chain(*tails), np.int32, count * CONTEXT).reshape(count, CONTEXT),
            starts=starts,
            max_shifts=np.minimum(slack * (previous >= first_drafted), rooms - 1).astype(np.int32),
            rooms=rooms,
            slots=self._kv_cache.slots(plan.kv.pages, plan.kv.offsets[-count:, None], ahead),
            keys=draw_keys(settings["key"][:, None], ahead + 1),
            history=self.history.plan(sequences),
        )
        step.plan = _widened(plan, drafts)

    def learn(self, plan: DraftPlan, result: StepResult) -> None:
        assert result.drafts
        self._budget.learn(result.drafts, plan.width, only_decodes=not plan.first_row)


def _widened(plan: StepPlan, drafts: DraftPlan) -> StepPlan:
    """Repeats each decode's row and draw `width` times."""
    count, width = len(drafts.starts), drafts.width
    if width == 1:
        return replace(plan, drafts=drafts)
    rows, draws = (
        np.concatenate([np.arange(first), first + np.arange(count).repeat(width)])
        for first in (drafts.first_row, drafts.first_draw)
    )
    counts, draw_rows = plan.counts.copy(), plan.draw_rows[draws]
    counts[-count:] = width
    draw_rows[drafts.first_draw :] = np.arange(drafts.first_row, len(rows))
    per_draw = "keys", "temperatures", "top_ps", "top_ks", "targets"
    return replace(
        plan,
        kv=replace(plan.kv, slots=plan.kv.slots[:, rows]),
        counts=counts,
        tokens=plan.tokens[rows],
        positions=plan.positions[rows],
        draw_rows=draw_rows,
        drafts=drafts,
        **{name: getattr(plan, name)[draws] for name in per_draw},
    )


def without_rejected(plan: DraftPlan, result: StepResult) -> StepResult:
    """Drops the rows and draws of rejected drafts and of padding."""
    assert result.drafts
    kept = np.flatnonzero(np.arange(plan.width) < result.drafts.kept[:, None])
    if len(kept) == plan.width * len(plan.starts):
        return result
    rows, draws = (
        np.concatenate([np.arange(first), first + kept])
        for first in (plan.first_row, plan.first_draw)
    )
    return result._replace(
        tokens=result.tokens[draws],
        logprobs=result.logprobs[draws],
        support_sizes=result.support_sizes[draws],
        routes=result.routes[rows],
        top=None if result.top is None else result.top[draws],
    )
