"""Turns a file of recorded rollouts into the calls that would have made them."""

import gzip
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Turn = tuple[list[int], list[int]]
"""The tokens that an episode is given, and its reply."""
Group = list[list[Turn]]
"""Episodes, whose first turns are given the prompt too."""


@dataclass(frozen=True)
class Call:
    """Starts some episodes. Each of their later turns is a call of its own."""

    prompt: list[int]
    seed: int
    episodes: list[list[Turn]]
    """One for each sample. Its first turn is given nothing besides the prompt."""


@dataclass(frozen=True)
class Recording:
    name: str
    calls: list[Call]
    stop_token: int
    max_new_tokens: int

    @property
    def longest(self) -> int:
        return max(
            len(call.prompt) + sum(len(given) + len(reply) for given, reply in episode)
            for call in self.calls
            for episode in call.episodes
        )

    def speed(self, seconds: float) -> dict[str, object]:
        episodes = [episode for call in self.calls for episode in call.episodes]
        tokens = sum(len(reply) for episode in episodes for _, reply in episode)
        return {
            "workload": self.name,
            "max_new_tokens": self.max_new_tokens,
            "calls": len(self.calls) + sum(len(episode) - 1 for episode in episodes),
            "tokens": tokens,
            "seconds": round(seconds, 2),
            "tokens_per_s": round(tokens / seconds),
        }


def load(
    path: Path, vocab_size: int, max_new_tokens: int | None, seeds: Iterator[int]
) -> Recording:
    """Recordings that draw on the same `seeds` share no prompt and no random number."""
    groups, stop_token = read_groups(path), vocab_size - 1
    longest = max(len(new) for group in groups for episode in group for _, new in episode)
    limit = max_new_tokens or 1 << (longest - 1).bit_length()
    calls = [call for group in groups for call in _calls(group, stop_token, limit, seeds)]
    return Recording(path.name.partition(".")[0], calls, stop_token, limit)


def read_groups(path: Path) -> list[Group]:
    """Gzipped JSON lines, one for each group, or else what `save_rollouts` wrote."""
    if path.suffix == ".gz":
        with gzip.open(path) as lines:
            groups = [_group(line, number) for number, line in enumerate(lines, 1) if line.strip()]
    else:
        from trainer_bridge import load_rollouts  # vLLM's environment may lack its dependencies.

        by_prompt: dict[tuple[int, ...], Group] = defaultdict(list)
        for rollout in load_rollouts(path):
            if rollout.token_ids:
                turn = rollout.prompt_ids, rollout.token_ids
                by_prompt[tuple(rollout.prompt_ids)].append([turn])
        groups = list(by_prompt.values())
    if not groups:
        raise ValueError("it holds no generated tokens")
    return groups


def _group(line: bytes, number: int) -> Group:
    try:
        record, group = json.loads(line), []
        for sample in record["samples"]:
            (given, new), *later = [(turn["given"], turn["new"]) for turn in sample]
            group.append([(record["prompt"] + given, new), *later])
        turns = [turn for episode in group for turn in episode]
        if not turns or not all(new for _, new in turns):
            raise ValueError("a group needs samples, and a turn needs new tokens")
        if not all(type(token) is int for given, new in turns for token in given + new):
            raise ValueError("tokens must be whole numbers")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"line {number} is not a recorded group: {error!r}") from None
    return group


def _calls(group: Group, stop_token: int, limit: int, seeds: Iterator[int]) -> list[Call]:
    """Samples that are first given the same tokens share a call.

    A reply is cut to `limit`. A shorter one ends with `stop_token` in place of its last token; all
    other tokens are below that.
    """
    # Random weights route by token. Without a shuffle for each group, the common words of all
    # groups would meet the same few experts, and a step would read too few weights.
    order = np.random.default_rng(next(seeds)).permutation(stop_token)

    def shuffled(tokens: list[int]) -> list[int]:
        return [int(order[token % stop_token]) for token in tokens]

    def reply(new: list[int]) -> list[int]:
        return shuffled(new[:limit]) if len(new) >= limit else [*shuffled(new[:-1]), stop_token]

    starts: dict[tuple[int, ...], list[list[Turn]]] = defaultdict(list)
    for (prompt, first), *later in group:
        turns = [(shuffled(given), reply(new)) for given, new in later]
        starts[tuple(shuffled(prompt))].append([([], reply(first)), *turns])
    return [Call(list(prompt), next(seeds), episodes) for prompt, episodes in starts.items()]
