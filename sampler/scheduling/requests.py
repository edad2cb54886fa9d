"""What goes into the engine and what comes out, in token ids."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

ExpertIds = NDArray[np.uint8 | np.int16]
FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 1.0
    """0 is greedy: it ignores truncation and reports temperature-1 log-probabilities."""
    top_p: float = 1.0
    top_k: int = 0

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_p < 1 or self.top_k > 0)


@dataclass(frozen=True, kw_only=True)
class GroupRequest:
    """Samples `first_sample` to `first_sample + n - 1` of one prompt.

    A draw is keyed by (seed, sample index, position in prompt plus completion). A partial
    rollout therefore continues unchanged if its tokens are appended to its prompt.
    """

    prompt: list[int]
    seed: int
    """The prompt's own seed, from 0 to 2**64 - 1."""
    n: int = 1
    first_sample: int = 0
    max_new_tokens: int = 256
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    """Every id that ends a rollout; the engine adds no EOS of its own."""
    routes: bool = False


@dataclass(frozen=True, kw_only=True)
class ScoreRequest:
    """The log-probability of each token after the first."""

    tokens: list[int]
    temperature: float = 1.0
    forced_routes: NDArray[np.int16] | None = None
    """[len(tokens) - 1, MoE layers, top_k]; -1 in a whole top_k row lets the router choose."""


Request = GroupRequest | ScoreRequest


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One finished sample. A score's "new tokens" are its request's `tokens[1:]`."""

    request_index: int
    sample_index: int
    token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int64]
    support_sizes: NDArray[np.int32] | None
    """Under top-p or top-k, how many of the likeliest tokens each draw was among."""
    prompt_routes: ExpertIds | None
    """[prompt - 1, MoE layers, top_k], one array for all samples that shared a prefill.

    It holds -1 if an abort or an error came before the first token.
    """
    routes: ExpertIds | None
    """[new tokens, MoE layers, top_k]: the rows after `prompt_routes`."""
    finish_reason: FinishReason
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    error: str = ""
