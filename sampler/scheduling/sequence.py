"""One sample on its way through the engine."""

import os
import struct
from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from hashlib import blake2b

import numpy as np

from sampler.api import Completion, ExpertIds, FinishReason, Job, Sampling, ScoreRequest
from sampler.cache.manager import SequenceCache

DRAW_SETTINGS = np.dtype(
    [("key", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("top_k", "i4"), ("top_logprobs", "i4")]
)

Priority = tuple[int, int, int]
"""A place in the queue, and a serial number that breaks ties."""
FIRST_TURN = 2048


def sample_key(seed: int, sample_index: int) -> int:
    """Where a sample's stream of random numbers starts."""
    return int.from_bytes(blake2b(f"{seed}/{sample_index}".encode(), digest_size=8).digest())


class SequenceStatus(Enum):
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()


@dataclass(frozen=True)
class LoadedAdapter:
    """One commit of a LoRA adapter."""

    slot: int
    version: int
    root_hash: bytes = field(default_factory=lambda: os.urandom(16))
    """Keeps its KV apart from all other. A name and a version could come again."""


@dataclass
class Prefill:
    """Shared by the samples that were forked from one run of their prompt."""

    routes: ExpertIds | None = None


class Sequence:
    """Its record (output, logprobs, versions, routes) only grows; its KV comes and goes."""

    def __init__(
        self, job: Job, request_index: int, sample_index: int, max_model_len: int, caching: bool
    ) -> None:
        self.job, self.request_index, self.sample_index = job, request_index, sample_index
        self.request = request = job.requests[request_index]
        self.scoring = isinstance(request, ScoreRequest)
        if isinstance(request, ScoreRequest):
            self.prompt, self.max_length = request.tokens, len(request.tokens)
            self.sampling = Sampling(
                temperature=request.temperature, top_logprobs=request.top_logprobs
            )
            seed, self.first_draw = 0, request.start - 1
            self.stops: frozenset[int] = frozenset()
            self.wants_routes, self.routes_from = True, self.first_draw
            self.forced_routes = request.forced_routes
            caching &= request.start > 1 and request.forced_routes is None
        else:
            self.prompt, self.first_draw = request.prompt, len(request.prompt) - 1
            self.max_length = min(len(self.prompt) + request.max_new_tokens, max_model_len)
            self.sampling, seed, self.stops = request.sampling, request.seed, request.stop_token_ids
            self.wants_routes, self.routes_from = request.routes, request.routes_from
            self.forced_routes = None
        key, sampling = sample_key(seed, sample_index), self.sampling
        settings = key, sampling.temperature, sampling.top_p, sampling.top_k, sampling.top_logprobs
        self.draw_settings = struct.pack("=Qffii", *settings)
        """One element of DRAW_SETTINGS."""

        self.max_new_tokens = self.max_length - len(self.prompt)
        self.output: list[int] = []
        self.logprobs, self.versions, self.support_sizes = array("f"), array("q"), array("i")
        self.top = bytearray()
        """For each new token, the likeliest tokens and then the bits of their logprobs."""
        self.prefill = Prefill()
        self.routes: list[ExpertIds] = []
        """Rows after the prompt's, copied from the cache when it ends or is computed again."""
        self.cached_tokens = 0
        self.slot, self.adapter_version = -1, -1
        """Of its adapter; -1 for the base."""

        self.status = SequenceStatus.WAITING
        self.place = 0, 0
        """The tag and the serial number of its episode's first turn; see priority.py."""
        self.priority: Priority = 0, 0, 0
        self.call_size = 0
        """The most tokens that all sequences of its call can hold."""
        self.continues = False
        """Whether its prompt is a sequence that ended here, and perhaps more."""
        self.next_turn = FIRST_TURN
        """With so many new tokens, it may have to make way for those that wait."""
        self.last_step = 0
        """The newest step that prefilled, forked or preempted it."""
        self.cache = SequenceCache(self.prompt, self.output, caching)
        self.num_tokens = len(self.prompt)
        """Includes tokens that steps still on the device have drawn."""
        self.num_inputs = min(self.num_tokens, self.max_length - 1)
        """How many of them go through the model. A sequence's last token never does."""
        if self.scoring and self.first_draw == self.num_inputs:
            self.num_inputs = 0
        self.num_computed = 0
        """Tokens whose KV exists once the steps scheduled so far have run."""
        self.num_computed_before = 0
        """The most that `num_computed` had reached when the sequence was preempted."""
        self.last_draw = 0
        """Index of its newest token among the draws of the step that made it."""

    def use(self, adapter: LoadedAdapter) -> None:
        """It must not be running."""
        self.slot, self.adapter_version = adapter.slot, adapter.version
        self.cache.rehash(adapter.root_hash)

    def can_fork(self, leader: "Sequence") -> bool:
        """Whether the leader's run of its prompt is all that this needs for its first token.

        Separate requests share only what the prefix cache would let them.
        """
        return self.num_inputs == self.num_tokens == len(self.prompt) and (
            self.request is leader.request
            or (
                self.cache.shareable
                and self.cache.root_hash == leader.cache.root_hash
                and self.prompt == leader.prompt
            )
        )

    def skip(self, accepted: int) -> None:
        """Counts the drafts that a step accepted. Steps are planned as if there were none."""
        self.num_tokens += accepted
        self.num_inputs = min(self.num_tokens, self.max_length - 1)
        if self.status is SequenceStatus.RUNNING:
            self.num_computed += accepted

    def completion(self, reason: FinishReason, error: str) -> Completion:
        routes = None
        if self.wants_routes:
            routes = self.routes[0] if len(self.routes) == 1 else np.concatenate(self.routes)
        k = self.sampling.top_logprobs
        top = np.frombuffer(self.top, np.int32).reshape(len(self.output), 2, k)
        return Completion(
            request_index=self.request_index,
            sample_index=self.sample_index,
            token_ids=np.array(self.output, np.int32),
            logprobs=np.array(self.logprobs, np.float32),
            versions=np.array(self.versions, np.int64),
            support_sizes=np.array(self.support_sizes, np.int32)
            if self.sampling.truncates
            else None,
            prompt_routes=self.prefill.routes,
            routes=routes,
            finish_reason=reason,
            cached_tokens=self.cached_tokens,
            error=error,
            top_token_ids=top[:, 0].copy() if k else None,
            top_logprobs=top[:, 1].view(np.float32).copy() if k else None,
        )
