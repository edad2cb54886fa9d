"""Sampling in torch, with the same random numbers as the kernel."""

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.operands import DRAW_CHUNK, Drawn, Draws


def sample(logits: Tensor, draws: Draws, truncate: bool) -> Drawn:
    rows, vocabulary = logits.shape
    greedy = draws.temperatures == 0
    temperatures = torch.where(greedy, 1, draws.temperatures)[:, None]
    scaled = (logits - logits.amax(-1, keepdim=True)) / temperatures
    sizes = torch.full_like(draws.targets, vocabulary)
    if truncate:
        dropped = (logits < _cutoffs(logits, temperatures, draws)) & ~greedy[:, None]
        scaled = scaled.masked_fill(dropped, -torch.inf)
        sizes -= dropped.sum(-1)

    chunks = functional.pad(scaled, (0, -vocabulary % DRAW_CHUNK), value=-torch.inf)
    chunks = chunks.view(rows, -1, DRAW_CHUNK) if vocabulary > DRAW_CHUNK else scaled[:, None]
    masses = chunks.logsumexp(-1)
    every_row, every_chunk, within = (torch.arange(n, device=logits.device) for n in chunks.shape)
    chunk = (masses + _gumbel(draws.keys, vocabulary + every_chunk)).argmax(-1)
    noise = _gumbel(draws.keys, chunk[:, None] * DRAW_CHUNK + within)
    tokens = chunk * DRAW_CHUNK + (chunks[every_row, chunk] + noise).argmax(-1)
    tokens = torch.where(greedy, logits.argmax(-1), tokens.clamp(max=vocabulary - 1))
    tokens = torch.where(draws.targets >= 0, draws.targets, tokens)
    logprobs = scaled[every_row, tokens] - masses.logsumexp(-1)
    return Drawn(tokens.int(), logprobs.float(), sizes)


def _cutoffs(logits: Tensor, temperatures: Tensor, draws: Draws) -> Tensor:
    vocabulary = logits.shape[1]
    ranked = logits.sort(descending=True).values
    top_ks = torch.where(draws.top_ks > 0, draws.top_ks, vocabulary).clamp(max=vocabulary)
    in_top_k = ranked >= ranked.gather(1, top_ks[:, None].long() - 1)
    shares = (ranked.double() / temperatures).masked_fill(~in_top_k, -torch.inf).softmax(-1)
    top_ps = torch.where(draws.top_ps < 1, draws.top_ps, torch.inf)[:, None]
    needed = in_top_k & (shares.cumsum(-1) - shares < top_ps)
    return ranked.gather(1, needed.sum(-1, keepdim=True).clamp(min=1) - 1)


def _gumbel(keys: Tensor, index: Tensor) -> Tensor:
    # torch has no unsigned arithmetic: constants wrap to signed, and shifts are masked.
    x = keys[:, None] + (index + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ (x >> 30 & 2**34 - 1)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ (x >> 27 & 2**37 - 1)) * (0x94D049BB133111EB - 2**64)
    uniform = ((x >> 41 & 2**23 - 1).float() + 0.5) * 2.0**-23
    return -torch.log(-torch.log(uniform))
