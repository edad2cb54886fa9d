"""Keeps a rollout for each row of TRL's batch, while TRL's own loop calls the tools."""

import math
from dataclasses import replace
from itertools import groupby
from typing import Any

from sampler_protos.types import Rollout
from trainer_bridge.client import SamplerClient

Turns = tuple[list[list[int]], list[list[float]], None]
"""What `_generate_single_turn` returns: token ids, logprobs, and no sets of candidates."""


class Episodes:
    """It uses no collective, since each process's episodes take their own number of turns."""

    def __init__(
        self, client: SamplerClient, max_tokens: int, stop: list[str], eos_ids: list[int]
    ) -> None:
        """`max_tokens` counts all that follows the prompt, the tools' tokens included."""
        self.rollouts: list[Rollout] = []
        self._client, self._max_tokens = client, max_tokens
        self._stops: dict[str, Any] = {"stop": stop, "stop_token_ids": eos_ids, "ignore_eos": True}

    def start(self, prompt_ids: list[list[int]], **sampling: Any) -> Turns:
        # TRL repeats each prompt, and may split the repeats between processes.
        n = math.gcd(*(len(list(repeats)) for _, repeats in groupby(prompt_ids)))
        groups = self._client.generate(
            prompt_ids[::n], n=n, max_new_tokens=self._max_tokens, **self._stops, **sampling
        )
        self.rollouts = [rollout for group in groups for rollout in group]
        return _latest_turns(self.rollouts)

    def extend(self, rows: list[int], sequences: list[list[int]]) -> Turns:
        """Each sequence is its row's prompt and episode, followed by the tools' results."""
        earlier, given = [], []
        for row, ids in zip(rows, sequences, strict=True):
            rollout = self.rollouts[row]
            room = self._max_tokens - (len(ids) - len(rollout.prompt_ids))
            earlier.append(replace(rollout, requested_tokens=room))
            given.append(ids[len(rollout.prompt_ids) + len(rollout.token_ids) :])
        extended = self._client.extend(earlier, given, **self._stops)
        for row, rollout in zip(rows, extended, strict=True):
            self.rollouts[row] = rollout
        return _latest_turns(extended)


def _latest_turns(rollouts: list[Rollout]) -> Turns:
    for rollout in rollouts:
        if rollout.finish_reason in ("abort", "error"):
            raise RuntimeError(f"a rollout ended with {rollout.finish_reason} {rollout.error}")
    token_ids = [r.token_ids[r.turn_start :] for r in rollouts]
    return token_ids, [r.logprobs[r.turn_start :].tolist() for r in rollouts], None
