"""A transformers model's forward pass on the sampler's kernels, with autograd."""

from trainer_bridge.exact.logprobs import ExactOutput, exact_logprobs
from trainer_bridge.exact.mode import make_exact

__all__ = ["ExactOutput", "exact_logprobs", "make_exact"]
