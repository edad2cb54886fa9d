"""From hidden states to log-probabilities, with only a part of the logits alive at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from sampler_kernels.backends import Kernels
from sampler_kernels.operands import Draws
from trainer_bridge.batching import Batch

FORWARD_LOGITS = 2**28
"""The forward pass takes whole rows, this many logits at a time."""
BACKWARD_COLUMNS = 8192
"""The backward pass takes this much of the vocabulary at a time, which it can do because each
row's logsumexp is known. So every part of the head's gradient is written only once. With few rows
it takes up to four times as much, since the host would otherwise fall behind the GPU."""


def score(
    kernels: Kernels, hidden: Tensor, weight: Tensor, scale: float, batch: Batch, entropy: bool
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies (zeros unless asked for) in the batch's layout."""
    drawn = rows, columns = batch.completion_mask.nonzero(as_tuple=True)
    sizes = None if batch.support_sizes is None else batch.support_sizes[drawn]
    logprobs, entropies = _Score.apply(  # type: ignore[no-untyped-call]
        hidden[rows, columns - 1], weight, kernels, scale,
        batch.input_ids[drawn], batch.temperatures[drawn], sizes, entropy,
    )  # fmt: skip
    zeros = logprobs.new_zeros(batch.completion_mask.shape)
    return zeros.index_put(drawn, logprobs), zeros.index_put(drawn, entropies)


class _Score(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        kernels: Kernels,
        scale: float,
        tokens: Tensor,
        temperatures: Tensor,
        sizes: Tensor | None,
        entropy: bool,
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropies, chosen, cutoffs = (torch.zeros_like(temperatures) for _ in range(4))
        head, step = weight.to(x.dtype), max(1, FORWARD_LOGITS // len(weight) // 128) * 128
        for part in (slice(start, start + step) for start in range(0, len(x), step)):
            logits = kernels.linear(x[part], head, scale=scale, dtype=torch.float32)
            targets, temps = tokens[part], temperatures[part]
            chosen[part] = logits.gather(1, targets[:, None])[:, 0]
            if entropy:
                entropies[part] = torch.special.entr((logits / temps[:, None]).softmax(1)).sum(1)
            if sizes is not None:
                cutoffs[part] = _truncate(logits, targets, chosen[part], sizes[part])
            off = torch.zeros_like(targets, dtype=torch.int32)
            draws = Draws(off.long(), temps, torch.ones_like(temps), off, targets.int())
            logprobs[part] = kernels.sample(logits, draws, False).logprobs
            del logits
        ctx.scale, ctx.truncated = scale, sizes is not None
        ctx.save_for_backward(x, weight, tokens, temperatures, logprobs, chosen, cutoffs)
        ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *columns = ctx.saved_tensors
        tokens, temperatures, logprobs, chosen, cutoffs = (column[:, None] for column in columns)
        slope, offset = ctx.scale / temperatures, logprobs - chosen / temperatures
        # d logprob / d logit = slope * (one-hot - p). Row factors go on x, which is smaller.
        factor, at_token = -grad[:, None] * slope, logprobs.expm1().to(x.dtype)
        scaled_x = (x * factor).to(x.dtype)
        d_x = torch.zeros_like(x, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        step = BACKWARD_COLUMNS * (4 if len(x) <= 2048 else 2 if len(x) <= 4096 else 1)
        for start in range(0, len(weight), step):
            part = weight[start : start + step].to(x.dtype)
            logits = _float32_matmul(x, part.T)
            if ctx.truncated:
                logits.masked_fill_(logits < cutoffs / ctx.scale, -torch.inf)
            torch.addcmul(offset, logits, slope, out=logits)
            p = logits.exp_().to(x.dtype)
            del logits
            index = (tokens - start).clamp(0, len(part) - 1)
            p.scatter_(1, index, at_token.where(index == tokens - start, p.gather(1, index)))
            d_x += _float32_matmul(p, part)
            if d_weight is not None:
                d_weight[start : start + len(part)] = p.T @ scaled_x
        return (d_x * factor).to(x.dtype), d_weight, *[None] * 6


def _truncate(logits: Tensor, tokens: Tensor, chosen: Tensor, sizes: Tensor) -> Tensor:
    """Keeps each row's `sizes` likeliest tokens, in place; the drawn token is always among them.

    Returns a cutoff halfway between the last logit kept and the first dropped, so that it still
    separates them when the backward pass recomputes the logits with other roundings.
    """
    cut = (sizes > 0) & (sizes < logits.shape[1])
    last = sizes.where(cut, 1)[:, None]
    # Pad with a huge logit, so that index i holds the i-th likeliest token.
    ranked = torch.nn.functional.pad(logits.topk(int(last.max()) + 1).values, (1, 0), value=3e38)
    last = last - (chosen[:, None] < ranked.gather(1, last)).long()
    kept, dropped = (ranked.gather(1, last + i).where(cut[:, None], -torch.inf) for i in (0, 1))
    logits.masked_fill_(logits < kept, -torch.inf).scatter_(1, tokens[:, None], chosen[:, None])
    return ((kept + dropped) / 2)[:, 0]


def _float32_matmul(left: Tensor, right: Tensor) -> Tensor:
    """A float32 result, not rounded to the operands' dtype on the way."""
    with torch.autocast(left.device.type, enabled=False):
        if left.is_cuda and left.dtype != torch.float32:
            return torch.mm(left, right, out_dtype=torch.float32)
        return left.float() @ right.float()
