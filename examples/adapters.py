"""Two LoRA adapters of the demo's frozen, random MoE learn different tasks through one sampler.

One counts up, 4 8 -> 9 0 1, and the other down, 4 8 -> 7 6 5. Both get the same prompts, in one
batch. The lower of their two rewards has to reach the goal.
"""

import argparse
import statistics
import sys
from copy import deepcopy

import numpy as np
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model

from examples import demo
from examples.learner import Learner
from examples.metrics import Metrics, timed
from trainer_bridge import SamplerClient

STRIDES = {"up": 1, "down": -1}
RANK = 16
ROOM = f"--max-adapters {len(STRIDES)} --max-adapter-rank {RANK} --adapter-experts"


def new_learner(base: torch.nn.Module, accelerator: Accelerator) -> Learner:
    lora = LoraConfig(
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = get_peft_model(deepcopy(base), lora)
    size = demo.PROMPTS * demo.SAMPLES
    return Learner(model, accelerator, learning_rate=3e-3, micro_batch=size, entropy_bonus=0.1)


def train(
    base: torch.nn.Module, client: SamplerClient, metrics: Metrics, args: argparse.Namespace
) -> float:
    """Stops once each adapter's mean reward over five steps is at the goal. Returns the lower."""
    accelerator = Accelerator(mixed_precision="bf16" if torch.cuda.is_available() else "no")
    learners = {name: new_learner(base, accelerator) for name in STRIDES}
    for name, learner in learners.items():
        learner.match(client.status(), merge_lora=False)
        client.sync_adapter(name, learner.model, version=0)
    rng, recent = np.random.default_rng(args.seed), 0.0
    while len(metrics.rows) < args.steps and recent < demo.GOAL:
        seconds: dict[str, float] = {}
        with timed(seconds, "generate"):
            prompts = rng.integers(demo.DIGITS, size=(demo.PROMPTS, 2)).tolist()
            groups = client.generate(
                prompts * len(learners),
                adapter=[name for name in learners for _ in prompts],
                n=demo.SAMPLES,
                max_new_tokens=demo.ANSWER_LENGTH,
                seed=int(rng.integers(2**63)),
                routes=True,
            )
        rows = {}
        with timed(seconds, "train"):
            for name, learner in learners.items():
                own = [group for group in groups if group[0].adapter == name]
                rewards = [[demo.reward(r, STRIDES[name]) for r in group] for group in own]
                rows[name] = learner.step(own, rewards)
        with timed(seconds, "sync"):
            for name, learner in () if args.no_sync else learners.items():
                client.sync_adapter(name, learner.model)
        each = {f"reward_{name}": row["reward"] for name, row in rows.items()}
        worst = {key: max(row[key] for row in rows.values()) for key in ("kl", "max_gap")}
        step = {"step": len(metrics.rows) + 1, "reward": min(each.values())}
        metrics.log(step | each | worst | seconds)
        recent = min(statistics.mean(row[key] for row in metrics.rows[-5:]) for key in each)
    return recent


def main(argv: list[str] | None = None) -> int:
    return demo.run(argv, __doc__, "runs/adapters", train, demo.DIGITS, 200, *ROOM.split())


if __name__ == "__main__":
    sys.exit(main())
