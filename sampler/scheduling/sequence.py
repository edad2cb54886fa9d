"""One sample on its way through the engine, and the call that it belongs to."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from sampler.scheduling.pages import chain_digest
from sampler.scheduling.requests import (
    Completion,
    ExpertIds,
    FinishReason,
    GroupRequest,
    Request,
    Sampling,
    ScoreRequest,
)

Routes = NDArray[np.int16]


class Job:
    """The sequences of one call."""

    def __init__(self, deliver: Callable[[list[Completion]], None]) -> None:
        self.deliver = deliver
        self.unfinished: dict[tuple[int, int], Sequence] = {}

    def add(self, index: int, request: Request, max_model_len: int) -> None:
        samples = range(1)
        if isinstance(request, GroupRequest):
            samples = range(request.first_sample, request.first_sample + request.n)
        for sample in samples:
            self.unfinished[index, sample] = Sequence(self, index, sample, request, max_model_len)

    def new_tokens(self) -> dict[tuple[int, int], list[int]]:
        """What each unfinished (request, sample) has generated. Any thread may ask."""
        return {key: sequence.output[:] for key, sequence in self.unfinished.copy().items()}


@dataclass
class Prefill:
    """Shared by the samples that were forked from one run of their prompt."""

    routes: ExpertIds | None = None


class Sequence:
    """Its record (output, logprobs, versions, routes) only grows; its pages come and go."""

    def __init__(
        self, job: Job, request_index: int, sample_index: int, request: Request, max_model_len: int
    ) -> None:
        self.job = job
        self.request_index = request_index
        self.sample_index = sample_index
        self.request = request
        self.scoring = isinstance(request, ScoreRequest)
        if isinstance(request, ScoreRequest):
            self.prompt, self.limit = request.tokens, len(request.tokens)
            self.sampling, seed = Sampling(temperature=request.temperature), 0
            self.stops: frozenset[int] = frozenset()
            self.wants_routes, self.forced_routes = True, request.forced_routes
        else:
            self.prompt = request.prompt
            self.limit = min(len(self.prompt) + request.max_new_tokens, max_model_len)
            self.sampling, seed, self.stops = request.sampling, request.seed, request.stop_token_ids
            self.wants_routes, self.forced_routes = request.routes, None
        key = blake2b(f"{seed}/{sample_index}".encode(), digest_size=8).digest()
        sampling = self.sampling
        self.draw_settings = (
            int.from_bytes(key), sampling.temperature, sampling.top_p, sampling.top_k
        )  # fmt: skip

        self.output: list[int] = []
        self.logprobs, self.versions, self.support_sizes = array("f"), array("q"), array("i")
        self.prefill = Prefill()
        self.routes: list[ExpertIds] = []
        """Rows after the prompt's, copied out whenever the sequence gives up its pages."""
        self.cached_tokens = 0
        self.finished = False

        self.length = len(self.prompt)
        """Tokens that exist, those drawn by steps still on the device included."""
        self.computed = 0
        """Positions whose KV is in `pages` once the steps scheduled so far have run."""
        self.computed_before = 0
        """The most that `computed` had reached when the sequence was preempted."""
        self.last_draw = 0
        """Index of its newest token among the draws of the step that made it."""
        self.pages = array("i")
        self.published = 0
        """Leading pages that the prefix cache has been offered."""
        self._digests: list[bytes] = []

    @property
    def goal(self) -> int:
        """Positions to compute before the next token. The last token is never an input."""
        return self.length if self.length < self.limit else self.limit - 1

    def known(self, start: int, end: int) -> list[int]:
        """Those of the tokens at these positions that have reached the host."""
        split = len(self.prompt)
        return self.prompt[start:end] + self.output[max(start - split, 0) : max(end - split, 0)]

    def digest(self, page: int, page_size: int) -> bytes:
        while (index := len(self._digests)) <= page:
            tokens = self.known(index * page_size, (index + 1) * page_size)
            self._digests.append(chain_digest(self._digests[-1] if index else b"", tokens))
        return self._digests[page]

    def follow(self, leader: "Sequence") -> None:
        """Take over the prompt that `leader` has just computed; the caller adds the pages."""
        self.computed, self.published = leader.computed, leader.published
        self.prefill, self.cached_tokens = leader.prefill, leader.cached_tokens
        self._digests = leader._digests[:]

    def completion(self, reason: FinishReason, error: str, no_routes: ExpertIds) -> Completion:
        prompt_routes = routes = None
        if self.wants_routes:
            routes = (
                self.routes[0] if len(self.routes) == 1 else np.vstack([no_routes, *self.routes])
            )
            prompt_routes = no_routes if self.scoring else self.prefill.routes
            if prompt_routes is None:
                prompt_routes = np.full((len(self.prompt) - 1, *no_routes.shape[1:]), -1, np.int16)
        return Completion(
            request_index=self.request_index,
            sample_index=self.sample_index,
            token_ids=np.array(self.output, np.int32),
            logprobs=np.array(self.logprobs, np.float32),
            versions=np.array(self.versions, np.int64),
            support_sizes=np.array(self.support_sizes, np.int32)
            if self.sampling.truncates
            else None,
            prompt_routes=prompt_routes,
            routes=routes,
            finish_reason=reason,
            cached_tokens=self.cached_tokens,
            error=error,
        )
