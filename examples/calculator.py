"""A small MoE learns to use a calculator, from random weights and rewards alone.

A question is two numbers and a word, and all arithmetic is modulo 11. When the model presses one of
the calculator's keys, it is given what that key makes of the two numbers. When it writes a number,
that is its answer, and the right one earns 1. So guessing earns 0.09.

    question    model   calculator   model
    7 5 TIMES   *       2            2

More groups run than a step needs. The unfinished ones are aborted, and go on after the weight sync.
"""

import argparse
import operator
import statistics
import sys

import numpy as np
import torch
from accelerate import Accelerator

from examples import demo
from examples.learner import Learner
from examples.metrics import Metrics, timed
from trainer_bridge import Rollout, SamplerClient

MODULUS = 11
OPERATIONS = operator.add, operator.sub, operator.mul
NUMBERS, KEYS, WORDS = range(11), range(11, 14), range(14, 17)  # The token ids.
GROUPS, RUNNING_GROUPS, SAMPLES = 16, 24, 16
TURN_TOKENS, EPISODE_TOKENS = 4, 8

Entry = Rollout | tuple[Rollout, list[int]]
"""What a stream takes: a rollout to resume or to leave as it is, or one with a tool's result."""


def calculate(question: list[int], operation: int) -> int:
    return int(OPERATIONS[operation](question[0], question[1])) % MODULUS


def reward(episode: Rollout) -> float:
    answer = calculate(episode.prompt_ids, WORDS.index(episode.prompt_ids[2]))
    return float(episode.token_ids[-1] == answer)


def call_tool(episode: Rollout) -> Entry:
    tokens = episode.token_ids
    if episode.finish_reason == "stop" and tokens[-1] in KEYS and len(tokens) < EPISODE_TOKENS:
        return episode, [calculate(episode.prompt_ids, KEYS.index(tokens[-1]))]
    return episode


def is_over(entry: Entry) -> bool:
    return isinstance(entry, Rollout) and entry.finish_reason != "abort"


def collect(
    client: SamplerClient, carried: list[list[Entry]], rng: np.random.Generator
) -> tuple[list[list[Rollout]], list[list[Entry]]]:
    """Returns at least GROUPS finished groups, and the others to carry into the next step."""
    shape = RUNNING_GROUPS - len(carried), 3
    questions = rng.integers([1, 1, WORDS.start], [MODULUS, MODULUS, WORDS.stop], shape).tolist()
    finished: list[list[Rollout]] = []
    while len(finished) < GROUPS:
        stream = client.stream_groups(
            [*carried, *questions],
            n=SAMPLES,
            max_new_tokens=TURN_TOKENS,
            stop_token_ids=[*NUMBERS, *KEYS],
            seed=int(rng.integers(2**63)),
            routes=True,
        )
        carried, questions = [], []
        for group in stream:
            entries = [call_tool(episode) for episode in group]
            if all(map(is_over, entries)):
                finished.append(group)
                if len(finished) == GROUPS:
                    stream.abort()
            else:
                carried.append(entries)
    return finished, carried


def train(
    model: torch.nn.Module, client: SamplerClient, metrics: Metrics, args: argparse.Namespace
) -> float:
    """Stops once the mean reward of five steps reaches the goal. Returns that mean."""
    accelerator = Accelerator(mixed_precision="bf16" if torch.cuda.is_available() else "no")
    learner = Learner(model, accelerator, learning_rate=3e-3, micro_batch=512, entropy_bonus=0.1)
    learner.match(client.status())
    rng = np.random.default_rng(args.seed)
    carried: list[list[Entry]] = []
    recent = 0.0
    while learner.steps < args.steps and recent < demo.GOAL:
        seconds: dict[str, float] = {}
        with timed(seconds, "generate"):
            groups, carried = collect(client, carried, rng)
        with timed(seconds, "train"):
            row = learner.step(groups, [[reward(episode) for episode in g] for g in groups])
        with timed(seconds, "sync"):
            if not args.no_sync:
                client.sync_weights(learner.model)
        tool_use = statistics.fmean(episode.turn_start > 0 for g in groups for episode in g)
        row |= {"tool_use": tool_use, "carried_groups": len(carried)}
        metrics.log({"step": learner.steps} | row | seconds)
        recent = statistics.mean(row["reward"] for row in metrics.rows[-5:])
    return recent


def main(argv: list[str] | None = None) -> int:
    return demo.run(argv, __doc__, "runs/calculator", train, WORDS.stop, steps=300)


if __name__ == "__main__":
    sys.exit(main())
