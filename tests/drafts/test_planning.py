"""What the drafter is shown, and how many rows its guesses get."""

import gc
import math
import weakref
from dataclasses import replace

import numpy as np
import pytest

from sampler.api import GroupRequest, Job
from sampler.scheduling import history as history_module
from sampler.scheduling.draft_budget import DraftBudget, StepCosts
from sampler.scheduling.history import CHUNK, CONTEXT, History
from sampler.scheduling.plan import DraftResult
from sampler.scheduling.sequence import Sequence


class Device:
    def __init__(self):
        self.history, self.chunks = History(), {}

    def start(self, prompt, output=()):
        sequence = Sequence(
            Job([GroupRequest(prompt=list(prompt), seed=0)], None), 0, 0, 10**6, True
        )
        self.history.join(sequence)
        sequence.output += output
        return sequence

    def texts(self, *sequences):
        """The tokens that each can draft from."""
        plan = self.history.plan(list(sequences))
        self.chunks.update(zip(plan.changed.tolist(), plan.chunks.tolist(), strict=True))
        tables = [plan.tables[first:end].tolist() for first, end in plan.spans]
        return [
            sorted(t for i in table for t in self.chunks[i][CONTEXT:] if t >= 0) for table in tables
        ]


def test_a_sequence_sees_its_prompt_and_its_siblings_of_any_call_or_turn_once():
    device = Device()
    first, second = device.start(range(300), range(300, 600)), device.start(range(300), [1000])
    stranger = device.start(range(1, 301), [2000])
    assert device.texts(second, stranger) == [[*range(300), 1000], [*range(1, 301), 2000]]
    first.output.append(600)
    device.history.leave(first, 1)
    later = device.start(range(610), [610])
    assert device.texts(second, later) == [[*range(611), 1000]] * 2
    own = [
        [t for t in chunk if t >= 0] for chunk in device.chunks.values() if 400 < chunk[99] < 700
    ]
    assert own and all(chunk == list(range(chunk[0], chunk[-1] + 1)) for chunk in own)


def test_a_group_is_freed_soon_after_its_last_sequence():
    device = Device()
    sequence = device.start([1, 2], [3])
    device.history.leave(sequence, 0)
    device.history.forget_idle(200)
    sibling = device.start([1, 2])
    assert device.texts(sibling) == [[1, 2, 3]]
    device.history.leave(sibling, 200)
    device.history.forget_idle(500)
    assert device.texts(device.start([1, 2])) == [[1, 2]]
    gone = weakref.ref(sequence)
    del sequence
    gc.collect()
    assert gone() is None


def test_a_full_ring_drops_the_oldest_text_and_mixes_no_groups(monkeypatch):
    monkeypatch.setattr(history_module, "RING_CHUNKS", 4)
    device, own = Device(), CHUNK - CONTEXT
    old, new = device.start([1], [1]), device.start([2])
    assert device.texts(old, new) == [[1, 1], [2]]
    new.output += [2] * 3 * own
    assert device.texts(old, new) == [[], [2] * (1 + 3 * own)]
    old.output.append(1)
    assert device.texts(old, new) == [[1], [2] * 3 * own]


ROWS = [1, 4, 16, 64, 128, 256, 512]
COSTS = StepCosts(
    ROWS, [0.002 + 5e-6 * n for n in ROWS], [0.002 + 5e-6 * n + 0.02 * (1 - 0.94**n) for n in ROWS]
)


def settled_budget(sequences, accuracy, costs=COSTS, attention_seconds=0.0):
    """Its last choice, and the share of steps in which it guessed."""
    budget, rng, guessed = DraftBudget(7, costs), np.random.default_rng(0), 0
    for _ in range(400):
        if budget.guesses_next():
            width, threshold = budget.choose(sequences, 512 // sequences)
            worth = np.sum(budget.chances[0] ** np.arange(1, width) >= threshold)
            live = np.full(sequences, 1 + worth)
            hits = np.minimum((rng.random((sequences, 8)) < accuracy).cumprod(1).sum(1), live)
            seconds = costs.seconds(np.array(sequences * width), live.sum())
            seconds += attention_seconds * math.ceil(width / costs.tile_rows)
            result = DraftResult(0 * live, live, hits, np.zeros((sequences, 8), int), seconds)
            budget.learn(result, width, True)
            guessed += 1
    return width, guessed / 400


def test_rows_go_where_they_pay():
    assert settled_budget(64, 0.9)[0] == 8
    assert 2 <= settled_budget(64, 0.4)[0] <= 4
    assert settled_budget(1, 0.4)[0] == 1  # Each row of one sequence reaches new experts.


def test_drafts_stay_within_a_tile_where_reading_the_kv_again_would_cost_more():
    narrow = replace(COSTS, tile_rows=3)
    assert settled_budget(64, 0.6, COSTS, attention_seconds=0.02)[0] > 3
    assert settled_budget(64, 0.6, narrow, attention_seconds=0.02)[0] == 3
    assert settled_budget(64, 0.6, narrow, attention_seconds=0.0002)[0] > 3


@pytest.mark.parametrize(("sequences", "share"), [(256, 0.03), (8, 0.25)])
def test_guessing_pauses_where_it_is_in_vain(sequences, share):
    width, guessed = settled_budget(sequences, 0.0)
    assert width == 1 and guessed < share
