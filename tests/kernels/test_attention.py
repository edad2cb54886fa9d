from itertools import count

import numpy as np
import pytest
import torch

from sampler_kernels import attention_plan, attention_ref
from sampler_kernels.attention_plan import SEGMENT, plan_work
from sampler_kernels.operands import PAGE, AttentionBatch, AttentionExtras
from tests.kernels.operands import (
    DTYPES,
    HALF,
    assert_close,
    attend,
    ints,
    normal,
    paged_cache,
    spans_for,
)

attention = pytest.importorskip("sampler_kernels.attention")


def group(pages, prompt, lengths, rows=1):
    """Decode rows for samples of one prompt, which share its whole pages."""
    lengths = [length + rows - 1 for length in lengths]
    shared = [next(pages) for _ in range(prompt // PAGE)]
    own = ([next(pages) for _ in range(-(-length // PAGE) - len(shared))] for length in lengths)
    return [
        (length - rows, rows, shared + rest, prompt)
        for length, rest in zip(lengths, own, strict=True)
    ]


def prefill(pages, start, rows):
    return [(start, rows, [next(pages) for _ in range(-(-(start + rows) // PAGE))], start + rows)]


def check(sequences, heads, kv_heads, dim, dtype, extras=None):
    cache = paged_cache([(table, at + n) for at, n, table, _ in sequences], kv_heads, dim, dtype)
    queries = normal(sum(rows for _, rows, *_ in sequences), heads, dim, dtype=dtype)
    expected = attend(attention_ref, queries.double(), *cache.double(), sequences, extras)
    assert_close(attend(attention, queries, *cache, sequences, extras), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 32), (7, 1, 80)])
def test_a_mixed_step_over_a_pool_of_nan_matches_float64(dtype, heads, kv_heads, dim):
    pages = count(2)
    edges = [row for length in (1, 63, 64, 65, 256, 257) for row in group(pages, 1, [length])]
    shared = group(pages, 530, [531, 800, 600]) + group(pages, 260, [510, 261], rows=4)
    check(
        edges + prefill(pages, 240, 35) + shared + prefill(pages, 0, 2), heads, kv_heads, dim, dtype
    )


@pytest.mark.parametrize("reach", [{"window": 1}, {"window": 100}, {"chunk": 90}, {}])
def test_windows_chunks_and_sinks_match_float64(reach):
    pages, sinks = count(), None if "chunk" in reach else normal(4, std=3.0)
    decodes = group(pages, 1, [1]) + group(pages, 520, [521, 541, 700])
    extras = AttentionExtras(**reach, sinks=sinks)
    check(decodes + prefill(pages, 330, 40) + prefill(pages, 0, 3), 4, 1, 32, HALF, extras)


@pytest.mark.parametrize("module", [attention, attention_ref])
@pytest.mark.parametrize("reach", [{}, {"window": 100}])
def test_drafts_that_end_before_their_planned_place_read_no_later_key(module, reach):
    """The plan has each span up to 3 positions late, and the last rows of some are padding."""
    sequences, extras = group(count(), 300, [301, 511, 513, 516], rows=4), AttentionExtras(**reach)
    starts, live = np.array([at for at, *_ in sequences]), np.array([4, 1, 2, 4])
    cache = paged_cache(
        [(s[2], s[0] + n) for s, n in zip(sequences, live, strict=True)], 1, 32, HALF
    )
    queries = normal(16, 8, 32)
    spans = spans_for(sequences)._replace(starts=np.add(starts, [3, 3, 1, 0]), drafting=4)
    positions = ints(starts[:, None] + np.minimum(np.arange(4), live[:, None] - 1)).flatten()
    batch = AttentionBatch(spans, positions, ints(module.plan(spans, 8, 1, HALF)))
    actual = module.attention(queries, *cache, batch, 32**-0.5, extras)
    rows = [(at, 1, sequences[row // 4][2], 300) for row, at in enumerate(positions.tolist())]
    assert_close(actual, attend(attention_ref, queries.double(), *cache.double(), rows, extras))
    if module is attention:
        assert torch.equal(actual, attend(attention, queries, *cache, rows, extras))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize(("first", "size"), [(SEGMENT, SEGMENT), (512, 1024), (128, 512)])
def test_a_plan_gives_each_row_each_of_its_keys_once_and_in_order(seed, first, size, monkeypatch):
    rng, pages, sequences = np.random.default_rng(seed), count(), []
    monkeypatch.setattr(attention_plan, "MAX_PARTS", int(rng.choice([8, 100, 8192])))
    for prompt in rng.integers(1, 2000, size=rng.integers(1, 6)):
        lengths = prompt + rng.integers(1, 900, size=rng.integers(1, 20))
        sequences += group(pages, prompt, lengths, rows=int(rng.choice([1, 1, 2, 4, 9])))
        sequences += prefill(pages, prompt, int(rng.integers(2, 70))) * int(rng.integers(2))
    rows = [(at + i + 1, table) for at, n, table, _ in sequences for i in range(n)]
    edges = [*range(0, size, first), *range(size, 5000, size)]
    work = plan_work(spans_for(sequences), 8, int(rng.integers(1, 70)), None, (first, size))

    items, folds = work[2:][: 6 * work[0]].reshape(-1, 6), work[2 + 6 * work[0] :][: 4 * work[1]]
    parts, ranges = {}, {}
    for first_row, size, table, start, end, part in items:
        assert start == 0 or end <= edges[edges.index(start) + 1]
        for offset, row in enumerate(range(first_row, first_row + size)):
            length, own = rows[row]
            reached = -(-min(end, length) // PAGE)
            assert work[table : table + reached].tolist() == own[:reached]
            target, key = (ranges, row) if part < 0 else (parts, part + offset)
            assert key not in target and part + offset < attention_plan.MAX_PARTS + (part < 0) * 99
            target[key] = [(row, start, min(end, length))]
    for row, first, stride, size in folds.reshape(-1, 4):
        assert row not in ranges
        ranges[row] = [parts.pop(first + index * stride)[0] for index in range(size)]
    assert not parts
    for row, (length, _) in enumerate(rows):
        owners, starts, ends = zip(*(r for r in ranges[row] if r[1] < length), strict=True)
        assert set(owners) == {row} and [*starts, length] == [0, *ends]


def keys_read(sequences):
    work = plan_work(spans_for(sequences), 8, 33)
    items = work[2:][: 6 * work[0]].reshape(-1, 6)
    return (items[:, 4] - items[:, 3]).sum()


def test_a_shared_prompt_is_read_once_for_its_samples():
    assert keys_read(group(count(), 1024, [1030] * 8)) == 1024 + 8 * 6


def test_episodes_with_prompts_of_their_own_read_their_common_history_once():
    episodes = group(count(), 1024, range(1300, 2100, 100))
    turns = [(start, rows, table, start) for start, rows, table, _ in episodes]
    assert keys_read(turns) == 1024 + sum(range(1300, 2100, 100)) - 8 * 1024


def test_groups_under_one_system_prompt_each_read_their_own_prompt_once():
    pages = count(4)
    rows = group(pages, 2048, [2050] * 4) + group(pages, 2048, [2050] * 4)
    rows = [(start, 1, [0, 1, 2, 3, *table[4:]], prompt) for start, _, table, prompt in rows]
    assert keys_read(rows) == 2 * 2048 + 8 * 2


def test_the_rows_of_a_short_span_share_one_read_of_its_keys():
    assert keys_read(group(count(), 1, [3000], rows=8)) == 3007


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "reach"),
    [
        (32, 4, 128, {}),
        (16, 8, 64, {}),
        (7, 1, 80, {}),
        (64, 8, 64, {"window": 128}),
        (40, 8, 128, {"chunk": 700}),
    ],
)
def test_prefill_decode_and_shared_decode_have_the_same_bits(heads, kv_heads, dim, reach):
    length, table = 2300, list(range(36))
    cache = paged_cache([(table, length)], kv_heads, dim, HALF)
    queries = normal(length, heads, dim, std=2.0)
    extras = AttentionExtras(**reach, sinks=normal(heads) if "window" in reach else None)

    def run(rows, sequences):
        return attend(attention, rows, *cache, sequences, extras)

    whole = run(queries, [(0, length, table, length)])
    for start in range(0, length, 230):
        rows, expected = queries[start : start + 230], whole[start : start + 230]
        assert torch.equal(run(rows, [(start, 230, table, length)]), expected)
        for size in (1, 2, 5, 23):
            spans = [(position, size, table, 1) for position in range(start, start + 230, size)]
            assert torch.equal(run(rows, spans), expected)
            for few in (1, 3):
                assert torch.equal(run(rows[: few * size], spans[:few]), expected[: few * size])
