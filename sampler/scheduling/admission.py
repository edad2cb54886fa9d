"""Refuses, before any work, the requests that could never run."""

from dataclasses import dataclass

import numpy as np

from sampler.errors import InvalidRequestError
from sampler.scheduling.requests import GroupRequest, Request, ScoreRequest

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-6, 1e6
"""Beyond these, tempered logits leave the range of float32."""


@dataclass(frozen=True, kw_only=True)
class Capacity:
    vocab_size: int
    max_model_len: int
    kv_tokens: int
    num_experts: int
    moe_layers: int
    top_k: int

    def check(self, index: int, request: Request) -> None:
        if isinstance(request, ScoreRequest):
            name, problem = "sequence", self._score_problem(request)
        else:
            name, problem = "prompt", self._group_problem(request)
        if problem:
            raise InvalidRequestError(f"{name} {index}: {problem}")

    def _group_problem(self, request: GroupRequest) -> str | None:
        length, sampling = len(request.prompt), request.sampling
        if length >= self.max_model_len:
            return (
                f"its {length} tokens leave no room for a new one "
                f"within --max-model-len {self.max_model_len}"
            )
        if request.n < 1 or min(request.max_new_tokens, request.first_sample) < 0:
            return "n must be at least 1, and max_new_tokens and first_sample at least 0"
        if not 0 < sampling.top_p <= 1 or not 0 <= sampling.top_k < 2**31:
            return f"top_p {sampling.top_p} is not in (0, 1], or top_k {sampling.top_k} is negative"
        limit = min(length + request.max_new_tokens, self.max_model_len)
        return self._common_problem(request.prompt, limit, sampling.temperature)

    def _score_problem(self, request: ScoreRequest) -> str | None:
        length, routes = len(request.tokens), request.forced_routes
        if length > self.max_model_len:
            return f"its {length} tokens exceed --max-model-len {self.max_model_len}"
        problem = self._common_problem(request.tokens, length, request.temperature)
        if problem or routes is None:
            return problem
        if routes.shape != (shape := (length - 1, self.moe_layers, self.top_k)):
            return f"its routes have shape {routes.shape}, not {shape}"
        given = np.sort(routes[(routes != -1).any(-1)])
        if given.size and not 0 <= given.min() <= given.max() < self.num_experts:
            return f"a token's routes must be all -1, or all from 0 to {self.num_experts - 1}"
        if (given[:, 1:] == given[:, :-1]).any():
            return "its routes name the same expert twice for one token"
        return None

    def _common_problem(self, tokens: list[int], limit: int, temperature: float) -> str | None:
        if not tokens:
            return "it is empty"
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocab_size:
                return f"token id {token} is outside the vocabulary of {self.vocab_size}"
        usable = MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE
        if temperature != 0 and not usable:
            return f"temperature {temperature} is neither 0 nor from 1e-6 to 1e6"
        if limit - 1 > self.kv_tokens:
            return (
                f"it may reach {limit} tokens, but the KV pool holds {self.kv_tokens}; "
                "ask for fewer, or raise --kv-tokens"
            )
        return None
