"""The trainer's log-probabilities, normalized as the sampler's were."""

from collections.abc import Callable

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
    sizes = [] if batch.support_sizes is None else [batch.support_sizes]
    return _for_each_draw(_normalize, logits, batch, batch.input_ids, batch.temperatures, *sizes)


def gather_logprobs(logits: Tensor, batch: Batch, token_ids: Tensor) -> Tensor:
    """As `token_logprobs`, but of `token_ids` [batch, length, k], and without top-p or top-k.

    The result has their shape, and is 0 outside completions and where an id is -1.
    """
    if token_ids.ndim != 3 or token_ids.shape[:2] != batch.input_ids.shape:
        raise ValueError(
            f"token_ids of shape {tuple(token_ids.shape)} are not k for each of "
            f"{tuple(batch.input_ids.shape)} ids"
        )
    if (largest := int(token_ids.max())) >= logits.shape[-1]:
        raise ValueError(f"token id {largest} is outside the vocabulary of {logits.shape[-1]}")
    return _for_each_draw(_gather, logits, batch, token_ids, batch.temperatures)


def _for_each_draw(
    function: Callable[..., Tensor], logits: Tensor, batch: Batch, *tensors: Tensor
) -> Tensor:
    """Calls `function` with the logits that predict drawn tokens, and those tokens' entries."""
    drawn = batch.completion_mask
    rows, length = drawn.shape
    if logits.ndim != 3 or logits.shape[0] != rows or logits.shape[1] > length:
        raise ValueError(f"logits of shape {tuple(logits.shape)} do not fit {rows} x {length} ids")
    first = length - logits.shape[1] + 1
    if drawn[:, :first].any():
        raise ValueError(f"logits for the last {logits.shape[1]} columns miss completion tokens")

    columns = [logits[:, :-1][drawn[:, first:]], *(tensor[drawn] for tensor in tensors)]
    step = max(1, _CHUNK_ELEMENTS // logits.shape[-1])
    if len(columns[0]) <= step:
        values = function(*columns)
    else:
        chunks = zip(*(column.split(step) for column in columns), strict=True)
        values = torch.cat([checkpoint(function, *c, use_reentrant=False) for c in chunks])
    return values.new_zeros(drawn.shape + values.shape[1:]).index_put((drawn,), values)


def _gather(logits: Tensor, tokens: Tensor, temperatures: Tensor) -> Tensor:
    logits = logits.float() / temperatures[:, None]
    logprobs = logits.gather(1, tokens.clamp(min=0)) - logits.logsumexp(dim=1, keepdim=True)
    return logprobs.where(tokens >= 0, 0)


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
