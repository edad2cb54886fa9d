"""Causal attention in torch, for its gradients. Queries, keys and values are [T, heads, D]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

MASKED_QUERIES = 1024
"""Where flash attention cannot run, masks are made for this many queries at a time."""


class Sequences(NamedTuple):
    lengths: list[int]
    bounds: Tensor
    """int32 on the device: where each starts, and where the last ends."""


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    sequences: Sequences,
    window: int,
    scale: float,
) -> Tensor:
    """`window` and `sinks` are as in `AttentionExtras`."""
    if q.is_cuda and q.dtype != torch.float32:
        return _flash(q, k, v, sinks, sequences, window, scale)
    parts = (x.transpose(0, 1)[None].split(sequences.lengths, dim=2) for x in (q, k, v))
    results = []
    for queries, keys, values in zip(*parts, strict=True):
        if not window and sinks is None:
            results.append(_sdpa(queries, keys, values, scale, is_causal=True))
            continue
        for i, block in enumerate(queries.split(MASKED_QUERIES, dim=2)):
            arguments = block, keys, values, sinks, i * MASKED_QUERIES, window, scale
            results.append(checkpoint(_masked, *arguments, use_reentrant=False))
    return torch.cat(results, dim=2)[0].transpose(0, 1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, **mask: Any) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True, **mask)


def _masked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    start: int,
    window: int,
    scale: float,
) -> Tensor:
    """One sequence's queries from position `start` on. All are [1, heads, length, D] here."""
    positions = torch.arange(k.shape[2], device=q.device)
    age = positions[start : start + q.shape[2], None] - positions
    hidden = (age < 0) | (age >= (window or len(positions)))
    mask = q.new_zeros(age.shape).masked_fill(hidden, -torch.inf).expand(*q.shape[:2], -1, -1)
    if sinks is not None:  # One more key and value, both zero, with the sink as its score.
        k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        mask = torch.cat([mask, sinks[:, None, None].expand(*q.shape[:3], 1)], dim=3)
    return _sdpa(q, k, v, scale, attn_mask=mask)


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    sequences: Sequences,
    window: int,
    scale: float,
) -> Tensor:
    """Calls what torch.nn.attention.varlen calls, whose own arguments change with every release."""
    # A longest sequence of 1 would select a decoding path that has no backward.
    bounds, longest = sequences.bounds, max(*sequences.lengths, 2)
    shape = bounds, bounds, longest, longest, 0.0, True
    options: dict[str, Any] = {"scale": scale}
    if window:
        options |= {"window_size_left": window - 1, "window_size_right": 0}
    out: Tensor
    if sinks is None:
        out = torch.ops.aten._flash_attention_forward(q, k, v, *shape, False, **options)[0]
    else:
        out = _WithSinks.apply(q, k, v, sinks, shape, options)  # type: ignore[no-untyped-call]
    return out


class _WithSinks(Function):
    """A sink only adds to the softmax's denominator. Flash attention's backward pass takes that
    and the output as arguments, so it is right as it stands once both include the sink."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, shape: Any, options: Any
    ) -> Tensor:
        out, of_keys, *state, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, *shape, False, **options
        )
        log_total = torch.logaddexp(of_keys, sinks.float()[:, None])  # [heads, T]
        result: Tensor = out.mul_((of_keys - log_total).exp().T[..., None])
        ctx.arguments, ctx.options = (*shape, *state), options
        ctx.save_for_backward(q, k, v, result, log_total, sinks)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_total, sinks = ctx.saved_tensors
        d_qkv = torch.ops.aten._flash_attention_backward(
            grad.contiguous(), q, k, v, out, log_total, *ctx.arguments, **ctx.options
        )
        sunk = (sinks.float()[:, None] - log_total).exp()
        d_sinks = -(sunk * (grad.float() * out).sum(dim=2).T).sum(dim=1)
        return *d_qkv, d_sinks, None, None
