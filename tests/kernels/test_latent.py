"""Latent attention against its definition in float64, in which keys and values are expanded."""

from itertools import count

import numpy as np
import pytest
import torch
from torch.nn import functional

from sampler_kernels import attention_ref, latent_ref
from sampler_kernels.operands import PAGE, AttentionBatch
from sampler_kernels.variants import LatentShape
from tests.kernels.operands import (
    DEVICE,
    DTYPES,
    HALF,
    assert_close,
    ints,
    normal,
    paged_cache,
    spans_for,
)

attention = pytest.importorskip("sampler_kernels.attention")
latent = pytest.importorskip("sampler_kernels.latent")

SMALL, GLM = LatentShape(32, 24, 16, 40, True), LatentShape(512, 192, 64, 256, True)


class Layer:
    """One sequence, on pages in reverse order in a pool of NaN."""

    def __init__(self, shape, heads, length, dtype):
        self.shape, self.heads, self.scale = shape, heads, (shape.plain + shape.rotary) ** -0.5
        self.up = normal(heads * (shape.plain + shape.value), shape.rank, dtype=dtype)
        self.up *= shape.rank**-0.5
        self.queries = normal(length, heads * (shape.plain + shape.rotary), dtype=dtype)
        self.entries = normal(length, shape.entry, dtype=dtype)
        angles = normal(length, shape.rotary // 2, dtype=dtype, std=3)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        self.table = list(range(length // PAGE, -1, -1))
        size = len(self.table), 1, PAGE, shape.entry
        self.cache = torch.full(size, torch.nan, dtype=dtype, device=DEVICE)

    def step(self, start, end, triton=True):
        around, shape, rows = latent if triton else latent_ref, self.shape, range(start, end)
        slots = ints([self.table[row // PAGE] * PAGE + row % PAGE for row in rows])
        queries = around.absorb_and_store(
            shape, self.queries[start:end], *self.entries[start:end].tensor_split([shape.rank], 1),
            self.up, ints(rows), slots, self.cos_sin, self.cache,
        )  # fmt: skip
        spans = spans_for([(start, end - start, self.table, 0)])
        batch = AttentionBatch(
            spans, ints(rows), ints(attention.plan(spans, self.heads, 1, queries.dtype, True))
        )
        attend = (attention if triton else attention_ref).attention
        mixed = attend(queries, self.cache, self.cache[..., : shape.rank], batch, self.scale)
        return around.expand_values(shape, mixed, self.up)

    def expected(self):
        shape, heads = self.shape, self.heads
        turns = torch.complex(*self.cos_sin.double()[:, None].chunk(2, 2))

        def rotate(x):
            pairs = (x[..., ::2], x[..., 1::2]) if shape.interleaved else x.chunk(2, 2)
            return torch.view_as_real(torch.complex(*pairs) * turns).flatten(2)

        q, entries = self.queries.double().unflatten(1, (heads, -1)), self.entries.double()
        q = torch.cat([q[..., : shape.plain], rotate(q[..., shape.plain :])], 2)
        kv = (entries[:, : shape.rank] @ self.up.double().T).unflatten(1, (heads, -1))
        rotary = rotate(entries[:, None, shape.rank :]).expand(-1, heads, -1)
        k, v = torch.cat([kv[..., : shape.plain], rotary], 2), kv[..., shape.plain :]
        by_head = (x.transpose(0, 1) for x in (q, k, v))
        return functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(0, 1)


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "interleaved"), [(5, True), (34, False)])
def test_a_prompt_matches_float64(heads, interleaved, dtype, triton):
    layer = Layer(SMALL._replace(interleaved=interleaved), heads, 350 // heads, dtype)
    assert_close(layer.step(0, 350 // heads, triton), layer.expected())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_latent_that_is_not_finite_reaches_only_the_rows_that_see_it(value):
    layer = Layer(SMALL, 2, 6, HALF)
    clean = layer.step(0, 6)
    layer.entries[4, 7] = value
    spoiled = layer.step(0, 6)
    assert torch.equal(spoiled[:4], clean[:4])
    assert spoiled[4:].isnan().all()


def test_a_gpu_with_little_shared_memory_takes_a_page_in_pieces(monkeypatch):
    small = attention.current_gpu()._replace(shared_bytes=8192)
    monkeypatch.setattr(attention, "current_gpu", lambda: small)
    layer = Layer(SMALL, 2, 70, HALF)
    assert_close(layer.step(0, 70), layer.expected())


@pytest.mark.parametrize(
    ("shape", "heads", "length"),
    [
        pytest.param(SMALL, 2, 270, marks=pytest.mark.slow),
        pytest.param(GLM, 20, 3000, marks=pytest.mark.gpu),
        pytest.param(LatentShape(512, 128, 64, 128, True), 128, 1100, marks=pytest.mark.gpu),
    ],
)
def test_decodes_and_drafts_have_the_bits_of_a_prefill(shape, heads, length):
    layer = Layer(shape, heads, length, HALF)
    whole = layer.step(0, length)
    assert_close(whole, layer.expected())
    across_edges = [(edge - 2, 4) for edge in (256, 512, 1024, 2048) if edge < length]
    for start, rows in (length - 1, 1), (63, 2), (200, 40), *across_edges:
        assert torch.equal(layer.step(start, start + rows), whole[start : start + rows])


@pytest.mark.parametrize(
    ("shape", "heads"),
    [pytest.param(SMALL, 20, marks=pytest.mark.slow), pytest.param(GLM, 20, marks=pytest.mark.gpu)],
)
def test_tokens_that_straddle_tiles_have_the_bits_that_they_have_alone(shape, heads):
    """Three samples with two drafts each, of which the last ones are padding, share a segment."""
    pages, width = count(8), 3
    sequences = [(start, width, [*range(8), next(pages)], 512) for start in (515, 518, 556)]
    live = np.array([3, 1, 2])
    lengths = [(table, start + n) for (start, _, table, _), n in zip(sequences, live, strict=True)]
    cache = paged_cache(lengths, 1, shape.entry, HALF)[0]
    queries = normal(3 * width, heads, shape.entry)
    starts = np.array([start for start, *_ in sequences])
    positions = (starts[:, None] + np.minimum(np.arange(width), live[:, None] - 1)).ravel()

    def run(spans, rows):
        batch = AttentionBatch(
            spans, ints(positions[rows]), ints(attention.plan(spans, heads, 1, HALF, True))
        )
        return attention.attention(queries[rows], cache, cache[..., : shape.rank], batch, 0.1)

    together = run(spans_for(sequences)._replace(drafting=3), slice(None))
    for row, position in enumerate(positions):
        alone = spans_for([(position, 1, sequences[row // width][2], 512)])
        assert torch.equal(run(alone, slice(row, row + 1))[0], together[row])
