"""Turns a file of recorded rollouts into the calls that would have made them."""

import gzip
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from trainer_bridge import load_rollouts

Turn = tuple[list[int], list[int]]
"""The tokens that an episode is given, and its reply. The first turn is given the prompt too."""
Group = list[list[Turn]]


@dataclass(frozen=True)
class Call:
    prompt: list[int]
    seed: int
    replies: list[list[int]]
    """One for each sample."""
    next_turns: list["Call | None"]
    """For each sample, the call that is sent once its reply has come."""

    def with_later_turns(self) -> Iterator["Call"]:
        pending = [self]
        while pending:
            yield (call := pending.pop())
            pending += filter(None, call.next_turns)


def read_groups(path: Path) -> list[Group]:
    """Gzipped JSON lines, one for each group, or else what `save_rollouts` wrote."""
    if path.suffix == ".gz":
        with gzip.open(path) as lines:
            groups = [_group(line, number) for number, line in enumerate(lines, 1) if line.strip()]
    else:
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


def first_calls(groups: list[Group], stop_token: int, max_new_tokens: int) -> list[Call]:
    """Samples with the same first turn share a call. Each later turn has its own.

    A reply is cut to `max_new_tokens`. A shorter one ends with `stop_token` in place of its last
    token; all other tokens are below that.
    """
    calls: list[Call] = []
    seeds = count()
    for index, group in enumerate(groups):
        # Random weights route by token. Without a shuffle for each group, the common words of all
        # groups would meet the same few experts, and a step would read too few weights.
        order = np.random.default_rng(index).permutation(stop_token).tolist()
        starts: dict[tuple[int, ...], Call] = {}
        for episode in group:
            history: list[int] = []
            previous: Call | None = None
            for given, new in episode:
                history = history + [order[token % stop_token] for token in given]
                reply = [order[token % stop_token] for token in new[:max_new_tokens]]
                if len(reply) < max_new_tokens:
                    reply[-1] = stop_token
                call = Call(history, next(seeds), [], [])
                if previous:
                    previous.next_turns[-1] = call
                else:
                    call = starts.setdefault(tuple(history), call)
                call.replies.append(reply)
                call.next_turns.append(None)
                history, previous = history + reply, call
        calls += starts.values()
    return calls
