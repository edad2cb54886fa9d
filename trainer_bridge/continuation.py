"""Continues a rollout on a server that keeps no session: the prompt to send, and the join."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sampler_protos.errors import invalid
from sampler_protos.types import NO_TOP_TOKEN, Rollout
from sampler_protos.v1 import sampler_pb2 as pb
from trainer_bridge import arguments
from trainer_bridge.route_memory import append_rows

_GIVEN_VALUES = {"logprobs": 0, "versions": -1, "support_sizes": 0}
"""The arrays that follow `token_ids`, and what each holds for a token that was given."""


@dataclass(frozen=True)
class Continuation:
    """More tokens for a rollout: the rest of its latest turn, or a next turn."""

    start: Rollout
    limit: int
    """The turn's `max_new_tokens`."""
    adapter: str | None
    given: pb.NextTurn | None = None
    """What comes before a next turn; None for the rest of the latest."""
    top_logprobs: int = 0
    """0 asks for as many as `start` has."""

    def prompt(self, name: str) -> pb.Prompt:
        start = self.start
        done = len(start.token_ids) - start.turn_start if self.given is None else 0
        if done > self.limit:
            raise invalid(f"{name} already has {done} tokens, over max_new_tokens {self.limit}")
        prompt = pb.Prompt(
            token_ids=arguments.token_ids(name, [*start.prompt_ids, *start.token_ids]),
            seed=start.seed,
            max_new_tokens=self.limit - done,
            sampling=arguments.sampling(
                start.temperature, start.top_p, start.top_k, self.top_logprobs or _top_width(start)
            ),
            first_sample=start.sample_index,
            resumed_tokens=done,
            adapter=self.adapter or "",
        )
        if self._is_episode:  # Without these two, a server of release 0.1.0 can still resume.
            prompt.next_turn.CopyFrom(self.given or pb.NextTurn())
            prompt.routes_from = _positions(start) - _unrouted_rows(start)
        return prompt

    def join(self, rest: Rollout) -> Rollout:
        """What `start` has recorded stands, even if new weights route its tokens otherwise."""
        start, given = self.start, rest.prompt_ids if self._is_episode else []
        fields: dict[str, Any] = {}
        for name, value in _GIVEN_VALUES.items():
            if (new := getattr(rest, name)) is not None:
                old = getattr(start, name)
                old = np.full(len(start.token_ids), value, new.dtype) if old is None else old
                fields[name] = np.concatenate([old, np.full(len(given), value, new.dtype), new])
        if start.routes is not None and rest.routes is not None:
            unrouted = _unrouted_rows(start)
            new_rows = unrouted + len(given) + len(rest.token_ids)
            kept = start.routes[:-unrouted] if unrouted else start.routes
            fields["routes"] = append_rows(kept, rest.routes[len(rest.routes) - new_rows :])
        if rest.top_logprobs is not None:
            fields |= _joined_top(start, len(given), rest)
        if self.given is not None:
            fields["turn_start"] = len(start.token_ids) + len(given)
            fields["cached_tokens"] = rest.cached_tokens
        return replace(
            start,
            token_ids=[*start.token_ids, *given, *rest.token_ids],
            text=rest.text,
            finish_reason=rest.finish_reason,
            error=rest.error,
            requested_tokens=self.limit,
            adapter=self.adapter,
            **fields,
        )

    @property
    def _is_episode(self) -> bool:
        return self.given is not None or self.start.turn_start > 0


def _top_width(rollout: Rollout) -> int:
    return 0 if rollout.top_logprobs is None else np.shape(rollout.top_logprobs)[1]


def _joined_top(start: Rollout, given: int, rest: Rollout) -> dict[str, NDArray[Any]]:
    """Given tokens have no likeliest tokens, and a turn that asked for fewer is padded."""
    before, fields = len(start.token_ids) + given, {}
    shape = before + len(rest.token_ids), max(_top_width(start), _top_width(rest))
    for name, nothing in NO_TOP_TOKEN.items():
        fields[name] = joined = np.full(shape, nothing, getattr(rest, name).dtype)
        joined[before:, : _top_width(rest)] = getattr(rest, name)
        if (old := getattr(start, name)) is not None:
            joined[: len(old), : _top_width(start)] = old
    return fields


def _positions(rollout: Rollout) -> int:
    """How many of its tokens have been inputs, and so have a row of routes."""
    return len(rollout.prompt_ids) + len(rollout.token_ids) - 1


def _unrouted_rows(rollout: Rollout) -> int:
    """Its routes end in rows of -1 if a turn was aborted before its first token."""
    if rollout.routes is None or not (rollout.routes[-1:] < 0).any():
        return 0
    unrouted = rollout.routes[::-1, :1, :1].ravel() < 0
    return len(unrouted) if unrouted.all() else int(unrouted.argmin())
