"""Random operands for the kernels, on the GPU if there is one and else for the interpreter."""

import numpy as np
import pytest
import torch

from sampler_kernels.operands import PAGE, AttentionBatch, Draws, Spans

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter cannot multiply bfloat16.
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
DTYPES = [torch.float32, HALF]


def normal(*shape, dtype=HALF, std=1.0):
    return torch.empty(shape, device=DEVICE, dtype=dtype).normal_(0, std)


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values, device=DEVICE).to(dtype)


def assert_close(actual, expected, dtype=None):
    """Each row is near its float64 reference, as a whole. NaN never passes."""
    limit = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype or actual.dtype]
    assert actual.shape == expected.shape
    error = (actual.double() - expected).flatten(1).norm(dim=1)
    assert (error <= limit * expected.flatten(1).norm(dim=1)).all(), error.max()


def spans_for(sequences):
    """From (first position, rows, pages, prompt length) for each sequence."""
    starts, counts, tables, prompts = zip(*sequences, strict=True)
    offsets = np.cumsum([0, *map(len, tables)])[:-1]
    fields = starts, counts, offsets, np.concatenate(tables), prompts
    return Spans(*(np.array(field, np.int32) for field in fields))


def attend(module, queries, keys, values, sequences, extras=None):
    spans = spans_for(sequences)
    positions = np.concatenate([start + np.arange(count) for start, count, *_ in sequences])
    work = module.plan(spans, queries.shape[1], keys.shape[1], queries.dtype)
    batch = AttentionBatch(spans, ints(positions), ints(work))
    return module.attention(queries, keys, values, batch, queries.shape[2] ** -0.5, extras)


def paged_cache(tables_and_lengths, kv_heads, dim, dtype):
    """Keys and values in which every slot that no sequence has written is NaN."""
    pages = 1 + max(max(table) for table, _ in tables_and_lengths)
    written = torch.zeros(pages, PAGE, dtype=torch.bool)
    for table, length in tables_and_lengths:
        positions = torch.arange(length)
        written[torch.tensor(table)[positions // PAGE], positions % PAGE] = True
    cache = normal(2, pages, kv_heads, PAGE, dim, dtype=dtype)
    return cache.masked_fill(~written.to(DEVICE)[:, None, :, None], torch.nan)


def draws_for(rows, temperature=1.0, top_p=1.0, top_k=0, target=-1):
    def column(value, dtype):
        return torch.as_tensor(value, dtype=dtype).expand(rows).contiguous().to(DEVICE)

    keys = torch.randint(-(2**63), 2**63 - 1, (rows,), device=DEVICE)
    floats = column(temperature, torch.float32), column(top_p, torch.float32)
    return Draws(keys, *floats, column(top_k, torch.int32), column(target, torch.int32))
