"""One sample on its way through the engine."""

import struct
from array import array
from dataclasses import dataclass
from enum import Enum, auto
from hashlib import blake2b

import numpy as np

from sampler.api import Completion, ExpertIds, FinishReason, Job, Sampling, ScoreRequest
from sampler.cache.manager import SequenceCache

DRAW_SETTINGS = np.dtype([("key", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("top_k", "i4")])


def sample_key(seed: int, sample_index: int) -> int:
    """Where a sample's stream of random numbers starts."""
    return int.from_bytes(blake2b(f"{seed}/{sample_index}".encode(), digest_size=8).digest())


class SequenceStatus(Enum):
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()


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
            self.sampling, seed = Sampling(temperature=request.temperature), 0
            self.stops: frozenset[int] = frozenset()
            self.wants_routes, self.routes_from = True, 0
            self.forced_routes = request.forced_routes
        else:
            self.prompt = request.prompt
            self.max_length = min(len(self.prompt) + request.max_new_tokens, max_model_len)
            self.sampling, seed, self.stops = request.sampling, request.seed, request.stop_token_ids
            self.wants_routes, self.routes_from = request.routes, request.routes_from
            self.forced_routes = None
        key, sampling = sample_key(seed, sample_index), self.sampling
        settings = key, sampling.temperature, sampling.top_p, sampling.top_k
        self.draw_settings = struct.pack("=Qffi", *settings)
        """One element of DRAW_SETTINGS."""

        self.max_new_tokens = self.max_length - len(self.prompt)
        self.output: list[int] = []
        self.logprobs, self.versions, self.support_sizes = array("f"), array("q"), array("i")
        self.prefill = Prefill()
        self.routes: list[ExpertIds] = []
        """Rows after the prompt's, copied from the cache whenever the sequence leaves it."""
        self.cached_tokens = 0

        self.status = SequenceStatus.WAITING
        # A score needs the logits of every position, and may have forced its experts.
        self.cache = SequenceCache(self.prompt, self.output, caching and not self.scoring)
        self.num_tokens = len(self.prompt)
        """Includes tokens that steps still on the device have drawn."""
        self.num_inputs = min(self.num_tokens, self.max_length - 1)
        """How many of them go through the model. A sequence's last token never does."""
        self.num_computed = 0
        """Tokens whose KV exists once the steps scheduled so far have run."""
        self.num_computed_before = 0
        """The most that `num_computed` had reached when the sequence was preempted."""
        self.last_draw = 0
        """Index of its newest token among the draws of the step that made it."""

    def completion(self, reason: FinishReason, error: str) -> Completion:
        routes = None
        if self.wants_routes:
            routes = self.routes[0] if len(self.routes) == 1 else np.concatenate(self.routes)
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
        )
