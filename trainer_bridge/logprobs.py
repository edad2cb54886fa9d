"""The trainer's log-probabilities, normalized as the sampler's were."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer_bridge.batching import Batch

# Logits are widened to float32 this many at a time, and again in the backward pass.
_CHUNK_ELEMENTS = 2**26


def token_logprobs(logits: Tensor, batch: Batch) -> Tensor:
    """Float32 [batch, length], laid out like `batch.logprobs`, with autograd.

    `logits` are the model's for `batch.input_ids`: all columns, or the last `logits_to_keep`.
    """
    drawn = batch.completion_mask
    rows, length = drawn.shape
    if logits.ndim != 3 or logits.shape[0] != rows or logits.shape[1] > length:
        raise ValueError(f"logits of shape {tuple(logits.shape)} do not fit {rows} x {length} ids")
    first = length - logits.shape[1] + 1
    if drawn[:, :first].any():
        raise ValueError(f"logits for the last {logits.shape[1]} columns miss completion tokens")

    columns = [logits[:, :-1][drawn[:, first:]], batch.input_ids[drawn], batch.temperatures[drawn]]
    if batch.support_sizes is not None:
        columns.append(batch.support_sizes[drawn])
    step = max(1, _CHUNK_ELEMENTS // logits.shape[-1])
    if len(columns[0]) <= step:
        values = _normalize(*columns)
    else:
        chunks = zip(*(column.split(step) for column in columns), strict=True)
        values = torch.cat([checkpoint(_normalize, *c, use_reentrant=False) for c in chunks])
    return values.new_zeros(drawn.shape).masked_scatter(drawn, values)


def _normalize(
    logits: Tensor, tokens: Tensor, temperatures: Tensor, support_sizes: Tensor | None = None
) -> Tensor:
    logits = logits.float() / temperatures[:, None]
    chosen = logits.gather(1, tokens[:, None])
    if support_sizes is not None and len(tokens):
        sizes = support_sizes.where(support_sizes > 0, logits.shape[1])[:, None]
        top = logits.topk(int(sizes.max())).values
        ranks = torch.arange(1, top.shape[1] + 1, device=top.device)
        # A token that has since dropped out of the likeliest takes the last place among them,
        # so its probability stays between 0 and 1.
        top = torch.where((ranks == sizes) & (chosen < top), chosen, top)
        logits = top.masked_fill(ranks > sizes, -torch.inf)
    return chosen[:, 0] - logits.logsumexp(dim=1)
