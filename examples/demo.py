"""A small MoE learns to count, from random weights and rewards alone. Nothing is downloaded.

A prompt is two digits, and the answer counts on from the second: 4 8 -> 9 0 1. The reward is the
share of the three digits that are right, so chance is 0.1.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from examples.learner import Learner
from examples.local_sampler import local_sampler
from examples.metrics import Metrics, timed
from trainer_bridge import Rollout, SamplerClient

DIGITS, ANSWER_LENGTH = 10, 3
PROMPTS, SAMPLES = 16, 16
GOAL = 0.85

Train = Callable[[torch.nn.Module, SamplerClient, Metrics, argparse.Namespace], float]


def new_model(seed: int, vocab_size: int = DIGITS) -> Qwen3MoeForCausalLM:
    torch.manual_seed(seed)
    config = Qwen3MoeConfig(
        vocab_size=vocab_size,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        norm_topk_prob=True,
        max_position_embeddings=64,
        initializer_range=0.1,
    )
    return Qwen3MoeForCausalLM(config)


def reward(rollout: Rollout, stride: int = 1) -> float:
    answer = (rollout.prompt_ids[-1] + stride * np.arange(1, ANSWER_LENGTH + 1)) % DIGITS
    return float(np.mean(answer == rollout.token_ids))


def train(
    model: torch.nn.Module, client: SamplerClient, metrics: Metrics, args: argparse.Namespace
) -> float:
    """Stops once the mean reward of five steps reaches the goal. Returns that mean."""
    accelerator = Accelerator(mixed_precision="bf16" if torch.cuda.is_available() else "no")
    learner = Learner(
        model, accelerator, learning_rate=3e-3, micro_batch=PROMPTS * SAMPLES, entropy_bonus=0.1
    )
    learner.match(client.status())
    rng = np.random.default_rng(args.seed)
    recent = 0.0
    while learner.steps < args.steps and recent < GOAL:
        seconds: dict[str, float] = {}
        with timed(seconds, "generate"):
            prompts = rng.integers(DIGITS, size=(PROMPTS, 2)).tolist()
            seed = int(rng.integers(2**63))
            groups = client.generate(
                prompts, n=SAMPLES, max_new_tokens=ANSWER_LENGTH, seed=seed, routes=True
            )
        with timed(seconds, "train"):
            row = learner.step(groups, [[reward(r) for r in group] for group in groups])
        with timed(seconds, "sync"):
            if not args.no_sync:
                client.sync_weights(learner.model)
        metrics.log({"step": learner.steps} | row | seconds)
        recent = statistics.mean(row["reward"] for row in metrics.rows[-5:])
    return recent


def run(
    argv: list[str] | None,
    description: str,
    out: str,
    train: Train,
    vocab_size: int,
    steps: int,
    *flags: str,
) -> int:
    """Trains a new model against a sampler with these `flags`. Returns 0 if it reached the goal."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=steps, help="give up after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(out))
    parser.add_argument("--no-sync", action="store_true", help="leave the sampler's weights alone")
    args = parser.parse_args(argv)
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")

    # At this size more threads only spin, and they take the other process's core.
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1")))
    model, metrics = new_model(args.seed, vocab_size), Metrics(args.out)
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with (
            local_sampler(folder, "--kv-tokens", "32768", "--dtype", dtype, *flags) as address,
            SamplerClient(address) as client,
        ):
            final = train(model, client, metrics, args)
    metrics.plot()
    first = metrics.rows[0]["reward"]
    print(
        f"Reward went from {first:.2f} to {final:.2f} in {len(metrics.rows)} steps; see {args.out}"
    )
    return 0 if final >= GOAL else 1


def main(argv: list[str] | None = None) -> int:
    return run(argv, __doc__, "runs/demo", train, DIGITS, steps=200)


if __name__ == "__main__":
    sys.exit(main())
