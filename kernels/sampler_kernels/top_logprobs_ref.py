"""The k likeliest tokens in torch, in the kernel's order."""

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.operands import Draws, TopTokens
from sampler_kernels.sampling_ref import sample


def top_logprobs(logits: Tensor, draws: Draws, truncate: bool, k: int) -> TopTokens:
    padded = functional.pad(logits, (0, max(k - logits.shape[1], 0)), value=-torch.inf)
    ranked, tokens = (each[:, :k] for each in padded.sort(descending=True, stable=True))
    best = sample(logits, draws._replace(targets=tokens[:, 0].int()), truncate)
    temperatures = torch.where(draws.temperatures == 0, 1, draws.temperatures)
    logprobs = (ranked - ranked[:, :1]) / temperatures[:, None] + best.logprobs[:, None]
    ranks = torch.arange(k, device=logits.device)
    kept = (ranks < best.support_sizes[:, None]) & (ranked > -torch.inf)
    return TopTokens(tokens.int().where(kept, -1), logprobs.float().where(kept, -torch.inf))
