"""Causal attention over a paged cache in torch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.operands import PAGE, AttentionBatch, AttentionExtras, Ints, Spans

GATHER_ELEMENTS = 1 << 20
"""Spans are batched while their gathered keys stay this small, and so in the CPU's cache."""


def plan(spans: Spans, heads: int, kv_heads: int, dtype: torch.dtype) -> Ints:
    return spans.pages


def _with_drafts_apart(batch: AttentionBatch) -> Spans:
    """Makes each row of the drafting spans a span of its own, which reads no later row's key."""
    spans = batch.spans
    if not spans.drafting:
        return spans
    plain = len(spans.counts) - spans.drafting
    first, counts = int(spans.counts[:plain].sum()), spans.counts[plain:]
    starts = batch.positions[first : first + int(counts.sum())].cpu().numpy()
    return spans._replace(
        starts=np.append(spans.starts[:plain], starts),
        counts=np.append(spans.counts[:plain], np.ones_like(starts)),
        page_offsets=np.append(
            spans.page_offsets[:plain], spans.page_offsets[plain:].repeat(counts)
        ),
    )


def attention(
    queries: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    extras: AttentionExtras | None = None,
) -> Tensor:
    window, chunk, sinks = extras or AttentionExtras()
    spans, device = _with_drafts_apart(batch), queries.device
    _, kv_heads, _, dim = k_cache.shape
    group = queries.shape[1] // kv_heads
    first_rows, lengths = np.cumsum(spans.counts) - spans.counts, spans.starts + spans.counts
    out = queries.new_zeros((*queries.shape[:2], v_cache.shape[3]))
    for count in np.unique(spans.counts):
        alike = np.flatnonzero(spans.counts == count)
        size = max(1, GATHER_ELEMENTS // (int(lengths[alike].max()) * kv_heads * dim))
        for chosen in np.split(alike, range(size, len(alike), size)):
            # A key that no row sees is read from the nearest that one does, since its own slot
            # may be freed or unwritten, and hold NaN.
            keys, starts = np.arange(lengths[chosen].max()), spans.starts[chosen, None]
            first = starts - window + 1 if window else starts // chunk * chunk if chunk else 0
            held = keys.clip(first, lengths[chosen, None] - 1)[:, None]
            pages = spans.pages[spans.page_offsets[chosen, None, None] + held // PAGE]
            cells = (pages.astype(np.int64) * kv_heads + np.arange(kv_heads)[:, None]) * PAGE
            index = torch.from_numpy(cells + held % PAGE).to(device)
            k, v = (functional.embedding(index, c.flatten(0, 2)) for c in (k_cache, v_cache))

            rows = torch.from_numpy(first_rows[chosen, None] + np.arange(count)).to(device)
            q = queries[rows].unflatten(2, (kv_heads, group)).transpose(1, 2).flatten(2, 3)
            own = batch.positions[rows].repeat_interleave(group, dim=1)[:, None, :, None]
            seen = torch.arange(len(keys), device=device)
            mask = seen <= own
            if window:
                mask &= seen > own - window
            if chunk:
                mask &= seen >= own // chunk * chunk
            if sinks is not None:  # A last key and value of zeros, whose score comes as a mask.
                k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
                scores = sinks.view(kv_heads, group, 1).repeat(len(chosen), 1, int(count), 1)
                others = torch.where(mask, 0, -torch.inf).to(q.dtype).expand(-1, kv_heads, -1, -1)
                mask = torch.cat([others, scores], dim=-1)
            result = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
            out[rows] = result.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)
    return out
