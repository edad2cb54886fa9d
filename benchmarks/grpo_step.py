"""A whole GRPO step by phase: TRL with transformers' generation, then TRL with the sampler.

    python -m benchmarks.grpo_step

Both runs get the same random weights, prompts and settings. The first step of each is not counted.
"""

import argparse
import gc
import random
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast, TrainerCallback
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from benchmarks.exact import random_model
from examples.local_sampler import local_sampler
from trainer_bridge import SamplerClient
from trainer_bridge.trl import SamplerGRPOTrainer

GPU = torch.cuda.is_available()


class Stopwatch(TrainerCallback):
    """Seconds per step: in all, and in the methods that it is asked to watch."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def now(self) -> float:
        if GPU:
            torch.cuda.synchronize()
        return time.perf_counter()

    def watch(self, owner: object, method: str, phase: str) -> None:
        original = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = self.now()
            result = original(*args, **kwargs)
            self.current[phase] += self.now() - start
            return result

        setattr(owner, method, timed)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.current: dict[str, float] = defaultdict(float)
        self.start = self.now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append(self.current | {"step": self.now() - self.start})

    def mean(self, phase: str) -> float:
        return sum(step.get(phase, 0) for step in self.steps[1:]) / len(self.steps[1:])


def run(name: str, make_trainer: Any, steps: int, args: argparse.Namespace) -> float:
    config, rng = AutoConfig.from_pretrained(args.model), random.Random(0)
    words = [f"<{token}>" for token in range(config.vocab_size)]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<0>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    prompts = [
        " ".join(rng.choices(words, k=args.prompt_tokens)) for _ in range(args.prompts * steps)
    ]
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(
            # With float32 masters, transformers would run its experts in float32, unfairly slow.
            model=random_model(config, torch.bfloat16),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<0>"),
            reward_funcs=lambda completions, **_: [rng.random() for _ in completions],
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            callbacks=[stopwatch],
            args=GRPOConfig(
                folder,
                max_steps=steps,
                num_generations=args.samples,
                max_completion_length=args.new_tokens,
                per_device_train_batch_size=args.micro_batch,
                gradient_accumulation_steps=args.prompts * args.samples // args.micro_batch,
                bf16=GPU,
                use_cpu=not GPU,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            ),
        )
        stopwatch.watch(trainer, "_generate", "sync and generate")
        stopwatch.watch(trainer, "training_step", "before the optimizer")
        if isinstance(trainer, SamplerGRPOTrainer):
            stopwatch.watch(trainer._link, "serve", "sync")
        trainer.train()

    sync, drawn, trained, step = map(
        stopwatch.mean, ["sync", "sync and generate", "before the optimizer", "step"]
    )
    tokens = trainer.state.num_input_tokens_seen / steps / args.prompts / args.samples
    print(
        f"{name}: {step:.2f} s a step = sync {sync:.2f} + generate {drawn - sync:.2f} + "
        f"reward, forward and backward {trained - drawn:.2f} + optimizer {step - trained:.2f} "
        f"({tokens - args.prompt_tokens:.0f} new tokens a rollout; steps counted: {steps - 1})",
        flush=True,
    )
    return step


def run_with_sampler(args: argparse.Namespace) -> float:
    length = args.prompt_tokens + args.new_tokens
    sizes = ["--max-model-len", length, "--kv-tokens", 2 * length * args.prompts * args.samples]
    with (
        local_sampler(args.model, "--random-weights", *map(str, sizes)) as address,
        SamplerClient(address) as client,
    ):
        trainer = partial(SamplerGRPOTrainer, sampler=client, exact=args.exact)
        return run("sampler", trainer, args.steps, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shape = Path(__file__).parent / "models" / "granite-1b-a400m"
    parser.add_argument("--model", default=str(shape), help="a folder with a config.json")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--micro-batch", type=int, default=64)
    parser.add_argument("--steps", type=int, default=2, help="per trainer, the first included")
    parser.add_argument("--exact", action="store_true", help="train on the sampler's kernels")
    parser.add_argument("--only", choices=["sampler", "transformers"], help="time just this one")
    args = parser.parse_args()
    if args.steps < 2 or args.prompts * args.samples % args.micro_batch:
        parser.error("--steps must be at least 2, and --micro-batch must divide the rollouts")

    print(torch.cuda.get_device_name() if GPU else "CPU", vars(args))
    seconds = {}
    if args.only != "transformers":
        seconds["sampler"] = run_with_sampler(args)
        gc.collect()
        torch.cuda.empty_cache()
    if args.only != "sampler":
        seconds["transformers"] = run("transformers", GRPOTrainer, args.steps, args)
    if not args.only:
        speedup = seconds["transformers"] / seconds["sampler"]
        print(f"The step is {speedup:.1f} times as fast with the sampler")


if __name__ == "__main__":
    main()
