"""What both GRPO loops need: options, problems, a model, a sampler, logs and checkpoints."""

import argparse
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, set_seed
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.learner import Learner
from examples.local_sampler import local_sampler
from examples.metrics import Metrics
from examples.problems import DATA_HELP, Problem, add_data_arguments, read_problems
from trainer_bridge import Rollout, SamplerClient

INSTRUCTION = "\nReason briefly, and end with the answer as a number."


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="hub name or folder")
    add("--data", default="openai/gsm8k:main", help=DATA_HELP)
    add_data_arguments(parser)
    add("--sampler", metavar="HOST:PORT", help="a running sampler; without it, start one here")
    add("--sampler-flags", default="--kv-tokens 65536", help="for that one")
    add("--out", type=Path, default=Path("runs/grpo"), help="for metrics, plot and checkpoint")
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    add("--steps", type=positive, default=200, help="optimizer steps in all")
    add("--save-every", type=positive, default=20, help="steps between checkpoints")
    add("--prompts", type=positive, default=16, help="per step and process")
    add("--samples", type=positive, default=8, help="per prompt")
    add("--max-new-tokens", type=positive, default=320, help="per sample")
    add("--micro-batch", type=positive, default=8, help="samples per backward pass")
    add("--learning-rate", type=float, default=2e-6, help="LoRA wants about 5e-5")
    add("--lora-rank", type=positive, help="train only adapters on the attention")
    add("--adapter", metavar="NAME", help="serve them unmerged, so that runs can share a sampler")
    add("--no-exact", action="store_true", help="keep transformers' kernels on a GPU")
    add("--seed", type=int, default=0, help="for data order, draws and adapters")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def chat(problem: Problem) -> list[dict[str, Any]]:
    """A prompt that came as a chat has its own instructions."""
    return problem.messages or [{"role": "user", "content": problem.question + INSTRUCTION}]


def check_grader(problems: list[Problem]) -> None:
    if not find_spec("math_verify"):
        advice = "math-verify is not installed: pip install -e '.[examples]'"
        if any(isinstance(problem.answer, str) for problem in problems):
            sys.exit(advice)
        print(f"{advice}. Without it, a reply such as 1/2 will end the run.", file=sys.stderr)


def check_lengths(problems: list[Problem], model: str, max_model_len: int) -> None:
    """Now, and not at the step that draws an overlong problem."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    for number, problem in enumerate(problems, 1):
        ids = tokenizer.apply_chat_template(
            chat(problem), add_generation_prompt=True, return_dict=False
        )
        if len(ids) >= max_model_len:
            sys.exit(
                f"problem {number} has {len(ids)} tokens, which leave no room to generate within "
                f"the sampler's --max-model-len {max_model_len}: {problem.question!r:.100}"
            )


@dataclass
class Run:
    args: argparse.Namespace
    problems: list[Problem]
    accelerator: Accelerator
    learner: Learner
    client: SamplerClient
    metrics: Metrics | None

    def generate(self, step: int) -> tuple[list[list[Rollout]], list[list[float]]]:
        """Groups and rewards. Problems and seeds follow from the step, so a run can resume."""
        args, accelerator = self.args, self.accelerator
        first = (step * accelerator.num_processes + accelerator.process_index) * args.prompts
        problems, seeds = [], []
        for serial in range(first, first + args.prompts):
            epoch, place = divmod(serial, len(self.problems))
            order = np.random.default_rng([args.seed, epoch]).permutation(len(self.problems))
            problems.append(self.problems[order[place]])
            seeds.append((args.seed << 32) + serial)
        groups = self.client.generate(
            [chat(problem) for problem in problems],
            n=args.samples,
            max_new_tokens=args.max_new_tokens,
            seed=seeds,
            routes=True,
            adapter=args.adapter,
        )
        pairs = zip(problems, groups, strict=True)
        return groups, [[problem.reward(r.text or "") for r in group] for problem, group in pairs]

    @contextmanager
    def main_process_alone(self) -> Iterator[bool]:
        """Yields True on the main process. The others wait before and after the block."""
        self.accelerator.wait_for_everyone()
        yield self.accelerator.is_main_process
        self.accelerator.wait_for_everyone()

    def sync(self, **options: Any) -> None:
        """The sampler's weight version is the number of steps taken."""
        client, learner, adapter = self.client, self.learner, self.args.adapter
        if self.accelerator.is_main_process:
            # The other processes' clients would not have noticed.
            if client.last_sync and not client.synced_last(adapter=adapter):
                own = "--adapter, over an unchanged base" if adapter else "sampler"
                raise RuntimeError(f"another client synced weights: give each run its own {own}")
            if adapter:
                client.sync_adapter(adapter, learner.model, version=learner.steps, **options)
            else:
                client.sync_weights(learner.model, version=learner.steps, **options)
        self.accelerator.wait_for_everyone()

    def record(self, row: dict[str, float]) -> None:
        if self.metrics:
            step = self.learner.steps
            self.metrics.log({"step": step} | row)
            if step % self.args.save_every == 0 or step == self.args.steps:
                self.learner.save(self.args.out / "checkpoint.pt")
                self.metrics.plot()


@contextmanager
def start(args: argparse.Namespace) -> Iterator[Run]:
    checkpoint = args.out / "checkpoint.pt"
    if checkpoint.exists() and not args.resume:
        sys.exit(f"{checkpoint} exists: pass --resume, or another --out")
    if args.resume and not checkpoint.exists():
        sys.exit(f"there is no {checkpoint} to resume from")
    if args.samples < 2 or not 0 <= args.seed < 2**32:
        sys.exit("--samples must be at least 2, and --seed from 0 to 2**32 - 1")
    if args.adapter is not None and not (args.adapter and args.lora_rank):
        sys.exit("--adapter needs a name, and --lora-rank")
    try:
        problems = read_problems(args.data, args.columns, args.split)
    except (ValueError, OSError) as error:
        sys.exit(str(error))
    check_grader(problems)
    accelerator = Accelerator(mixed_precision="bf16" if torch.cuda.is_available() else "no")
    if accelerator.distributed_type not in ("NO", "MULTI_CPU", "MULTI_GPU"):
        sys.exit(f"the examples run alone or under DDP, not {accelerator.distributed_type.value}")

    with ExitStack() as stack:
        address = args.sampler
        if address is None and accelerator.is_main_process:
            room = f"--max-adapters 1 --max-adapter-rank {args.lora_rank} " if args.adapter else ""
            flags = shlex.split(room + args.sampler_flags)
            address = stack.enter_context(local_sampler(args.model, *flags))
        address = broadcast_object_list([address])[0]
        learner = Learner(
            load_model(args),
            accelerator,
            learning_rate=args.learning_rate,
            micro_batch=args.micro_batch,
        )
        if args.resume:
            learner.load(checkpoint)
        is_main = accelerator.is_main_process
        # Only the main process syncs, so only its client can insist on its own weights.
        client = stack.enter_context(SamplerClient(address, exclusive=is_main))
        status = client.status()
        if args.adapter and not status.max_adapters:
            sys.exit("--adapter needs a sampler started with --max-adapters")
        check_lengths(problems, args.model, status.max_model_len)
        learner.match(status, exact=not args.no_exact, merge_lora=not args.adapter)
        accelerator.print(f"Exact mode is {'on' if learner.exact else 'off'}")
        metrics = Metrics(args.out, keep_steps=learner.steps) if is_main else None
        run = Run(args, problems, accelerator, learner, client, metrics)
        run.sync()
        yield run
    # A DDP wrapper that outlives the process group can deadlock the interpreter's exit.
    learner.model = accelerator.unwrap_model(learner.model)
    accelerator.free_memory()
    accelerator.end_training()


def load_model(args: argparse.Namespace) -> Any:
    set_seed(args.seed)
    # Float32 master weights: in bfloat16, most updates this small would round away.
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if args.lora_rank:
        from peft import LoraConfig, get_peft_model

        attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
        lora = LoraConfig(r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules=attention)
        model = get_peft_model(model, lora)
    return model
