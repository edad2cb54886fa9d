"""A drafter that knows the rollouts, and is right as often as it is told to be."""

import numpy as np
import torch

from sampler.scheduling.plan import draw_keys
from sampler.scheduling.sequence import sample_key
from sampler_kernels.operands import Guesses


class Oracle:
    def __init__(self, requests, completions, device="cpu"):
        samples = [(request, sample) for request in requests for sample in request.samples]
        keys = [
            draw_keys(
                np.array([sample_key(request.seed, sample)], np.uint64),
                len(request.prompt) + np.arange(len(completion.token_ids)),
            )
            for (request, sample), completion in zip(samples, completions, strict=True)
        ]
        self._keys, order = torch.from_numpy(np.concatenate(keys)).to(device).sort()
        tokens = np.concatenate([completion.token_ids for completion in completions])
        self._right = torch.from_numpy(tokens).to(device)[order]
        self._tokens = self._right.clone()

    def set_accuracy(self, accuracy, wrong=None):
        """In place, since CUDA graphs point to the table."""
        right = torch.rand(len(self._keys), generator=torch.Generator().manual_seed(0)) < accuracy
        wrong = (self._right - 1).abs() if wrong is None else wrong
        self._tokens.copy_(self._right.where(right.to(self._keys.device), wrong))

    def update(self, history):
        pass

    def guess(self, batch, depth):
        ahead = batch.shifts[:, None] + torch.arange(depth, device=self._keys.device)
        at = torch.searchsorted(self._keys, batch.keys.gather(1, ahead))
        tokens = self._tokens[at.clamp(max=len(self._keys) - 1)]
        return Guesses(tokens, torch.zeros_like(tokens))
