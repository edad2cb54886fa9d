"""On-policy distillation between two small MoEs. Nothing is downloaded.

The teacher is first taught the counting task of `examples.demo`, and is then served read-only. The
student samples, the teacher scores those rollouts, and the student moves towards the teacher's
likeliest tokens. The reward is only watched.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import PreTrainedModel

from examples.demo import ANSWER_LENGTH, DIGITS, new_model, reward
from examples.local_sampler import local_sampler
from examples.metrics import Metrics
from trainer_bridge import SamplerClient, collate, collate_scores, gather_logprobs, replay_routes

PROMPTS, SAMPLES, TOP_LOGPROBS = 16, 4, 4


def new_teacher(seed: int) -> PreTrainedModel:
    model = new_model(seed)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(30):
        prompts = torch.randint(DIGITS, (64, 2))
        answers = (prompts[:, 1:] + torch.arange(1, ANSWER_LENGTH + 1)) % DIGITS
        labels = torch.cat([torch.full_like(prompts, -100), answers], 1)
        model(torch.cat([prompts, answers], 1), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def distill(
    model: PreTrainedModel,
    student: SamplerClient,
    teacher: SamplerClient,
    metrics: Metrics,
    steps: int,
) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(1, steps + 1):
        prompts, seed = torch.randint(DIGITS, (PROMPTS, 2)), int(torch.randint(2**62, ()))
        groups = student.generate(
            prompts, n=SAMPLES, max_new_tokens=ANSWER_LENGTH, seed=seed, routes=True
        )
        rollouts = [rollout for group in groups for rollout in group]
        batch = collate(rollouts)
        target = collate_scores(teacher.score(rollouts, top_logprobs=TOP_LOGPROBS), batch)
        assert target.top_token_ids is not None and target.top_logprobs is not None

        with replay_routes(model, batch.routes):
            logits = model(**batch.model_inputs()).logits
            logprobs = gather_logprobs(logits, batch, target.top_token_ids)
            cross_entropy = -(target.top_logprobs.exp() * logprobs).sum(-1)
            cross_entropy[batch.completion_mask].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        student.sync_weights(model)

        # The student drew the tokens, so this estimates KL(student || teacher) without bias.
        kl = (batch.logprobs - target.logprobs)[batch.completion_mask].mean().item()
        mean_reward = statistics.mean(map(reward, rollouts))
        metrics.log({"step": step, "teacher_kl": kl, "reward": mean_reward})


@contextmanager
def served(model: PreTrainedModel, *flags: str) -> Iterator[SamplerClient]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with (
            local_sampler(folder, "--device", "cpu", "--kv-tokens", "8192", *flags) as address,
            SamplerClient(address) as client,
        ):
            yield client


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/distill"))
    args = parser.parse_args(argv)
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")

    # At this size more threads only spin, and they take the other processes' cores.
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1")))
    model, metrics = new_model(args.seed), Metrics(args.out)
    with served(new_teacher(args.seed + 1), "--read-only") as teacher, served(model) as student:
        distill(model, student, teacher, metrics, args.steps)
    first, last = (metrics.rows[index]["teacher_kl"] for index in (0, -1))
    print(f"The KL from the teacher went from {first:.2f} to {last:.2f}; see {args.out}")
    return 0 if last < first else 1


if __name__ == "__main__":
    sys.exit(main())
