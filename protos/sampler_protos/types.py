"""What a client gets back, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "abort", "error"]
NO_TOP_TOKEN = {"top_token_ids": -1, "top_logprobs": -np.inf}
"""What these two arrays hold in a place that no token fills."""


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """One sample of one prompt. `logprobs`, `versions` and `support_sizes` follow `token_ids`.

    `extend` makes it an episode: several turns of the model's, with given tokens between them.
    Those have log-probability 0, version -1 and support size 0.
    """

    prompt_ids: list[int]
    token_ids: list[int]
    """All that follows the prompt."""
    logprobs: NDArray[np.float32]
    """Of the distribution that each token was drawn from: after temperature and truncation."""
    versions: NDArray[np.int64]
    """The version of the weights that drew each token; under an adapter, the adapter's."""
    routes: NDArray[np.int16] | None = None
    """[prompt + new tokens - 1, MoE layers, top_k]; row i belongs to input position i."""
    text: str | None = None
    """The latest turn, decoded without special tokens; None if the server has no tokenizer."""
    finish_reason: FinishReason
    support_sizes: NDArray[np.int32] | None = None
    """Under top-p or top-k, how many of the likeliest tokens each draw was among."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    """The prompt's own seed: `generate([prompt], seed=[seed])` draws this group again."""
    prompt_index: int = 0
    sample_index: int = 0
    cached_tokens: int = 0
    """Tokens before the latest turn that came from the prefix cache."""
    error: str = ""
    """The cause, when `finish_reason` is "error"."""
    requested_tokens: int | None = None
    """The latest turn's `max_new_tokens`; None if it was loaded from a file that lacks it."""
    turn_start: int = 0
    """Where the model's latest turn starts in `token_ids`."""
    top_token_ids: NDArray[np.int32] | None = None
    """[tokens, k]: the likeliest of each draw, in order. -1 where no token could be drawn."""
    top_logprobs: NDArray[np.float32] | None = None
    """[tokens, k], from the distribution of `logprobs`. -inf where the id is -1."""
    adapter: str | None = None
    """The LoRA adapter that drew the latest turn; None for the base."""

    @property
    def generated(self) -> NDArray[np.bool_]:
        """For each of `token_ids`, whether the model drew it."""
        drawn = np.asarray(self.versions) >= 0
        drawn[self.turn_start :] = True
        return drawn


@dataclass(frozen=True, kw_only=True)
class TokenDelta:
    """The newest tokens of an unfinished rollout. sampler.proto says what they guarantee."""

    prompt_index: int
    sample_index: int
    start: int
    """How many tokens the call drew for this rollout before these."""
    token_ids: list[int]
    logprobs: NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class Score:
    """One scored sequence. Each array has an entry for every token after the first, or for
    every one of a rollout's `token_ids`.
    """

    logprobs: NDArray[np.float32]
    routes: NDArray[np.int16]
    """[tokens, MoE layers, top_k], of the input position before each scored token."""
    versions: NDArray[np.int64]
    top_token_ids: NDArray[np.int32] | None = None
    top_logprobs: NDArray[np.float32] | None = None
    """These two are as in `Rollout`."""
    token_ids: NDArray[np.int32] | None = None
    """The tokens that were scored."""
    temperature: float = 1.0


@dataclass(frozen=True, kw_only=True)
class ReplicaStatus:
    """One replica of a fleet. Its namesake in sampler.proto describes each field."""

    state: str
    speed: float
    rollouts: int
    generated_tokens: int
    moved_rollouts: int
    restarts: int


@dataclass(frozen=True, kw_only=True)
class Status:
    """A snapshot of a server. `StatusResponse` in sampler.proto describes each field."""

    state: str
    model: str
    device: str
    dtype: str
    moe_backend: str
    attention_backend: str
    bit_exact: bool
    max_model_len: int
    vocab_size: int
    has_tokenizer: bool
    weight_version: int
    last_sync_seconds: float
    running: int
    waiting: int
    queued_tokens: int
    unread_bytes: int
    kv_tokens: int
    kv_tokens_used: int
    steps: int
    generated_tokens: int
    computed_tokens: int
    cached_tokens: int
    recomputed_tokens: int
    preemptions: int
    replicas: tuple[ReplicaStatus, ...]
    expert_dtype: str = ""
    read_only: bool = False
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    max_adapters: int = 0
    adapters: dict[str, int] = field(default_factory=dict, hash=False)
