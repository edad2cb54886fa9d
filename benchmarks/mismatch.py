"""The trainer's gap to the sampler on the same weights: plain transformers, replay and exact mode.

    python -m benchmarks.mismatch ibm-granite/granite-3.1-1b-a400m-instruct

`--steps` then trains in exact mode, on random advantages, and compares again after each sync.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.exact import random_model
from benchmarks.shapes import keep_layers
from examples.local_sampler import local_sampler
from examples.problems import read_problems
from sampler_kernels.formats import EXPERT_FORMATS
from trainer_bridge import (
    Batch,
    Mismatch,
    SamplerClient,
    collate,
    exact_logprobs,
    make_exact,
    measure_mismatch,
    replay_routes,
    token_logprobs,
)

GPU = torch.cuda.is_available()


class WidenedProducts(TorchFunctionMode):
    """Bfloat16 GEMMs as a GPU makes them, summed in float32 and rounded once.

    Torch does the same on a CPU without bfloat16 instructions, but seven times slower.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear:
            wide: list[Any] = [x if x is None else x.float() for x in args]
            return linear(*wide).to(args[0].dtype)
        return func(*args, **kwargs or {})


@contextmanager
def start_sampler(config: Any, args: argparse.Namespace) -> Iterator[SamplerClient]:
    flags = ["--dtype", "bfloat16", "--kv-tokens", str(args.kv_tokens), "--max-model-len", "2048"]
    flags += ["--expert-dtype", args.expert_dtype]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        source = [folder, "--random-weights"] if args.random_weights else [args.model]
        with local_sampler(*source, *flags) as address, SamplerClient(address) as client:
            yield client


def load_model(config: Any, dtype: str, args: argparse.Namespace) -> Any:
    if args.random_weights:
        model = random_model(config, getattr(torch, dtype))
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    if not GPU:
        model.set_experts_implementation("eager")
    return model.cuda() if GPU else model


def sample(client: SamplerClient, seed: int, args: argparse.Namespace) -> list[Batch]:
    prompts: list[Any]
    if args.random_weights:
        rng, vocabulary = np.random.default_rng(seed), client.status().vocab_size
        lengths = np.geomspace(8, 320, args.prompts).astype(int)
        prompts = [rng.integers(vocabulary, size=length).tolist() for length in lengths]
    else:
        problems = read_problems(args.data)[: args.prompts]
        prompts = [[{"role": "user", "content": problem.question}] for problem in problems]
    groups = client.generate(
        prompts,
        n=args.samples,
        max_new_tokens=args.max_new_tokens,
        seed=seed,
        ignore_eos=args.random_weights,
        routes=True,
    )
    rollouts, size = [rollout for group in groups for rollout in group], args.micro_batch
    parts = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
    return [collate(part).to("cuda" if GPU else "cpu") for part in parts]


@torch.no_grad()
def compare(model: Any, batch: Batch, mode: str) -> Mismatch:
    with replay_routes(model, batch.routes, force=mode == "replay") as choices:
        if mode == "exact":
            logprobs = exact_logprobs(model, batch).logprobs
        else:
            with nullcontext() if GPU else WidenedProducts():
                logprobs = token_logprobs(model(**batch.model_inputs()).logits, batch)
    return measure_mismatch(logprobs, batch, router_choices=choices)


def report(model: Any, batches: list[Batch], dtype: str, mode: str) -> None:
    m = Mismatch.combine(compare(model, batch, mode) for batch in batches)
    gaps = f"{m.kl:.3g} | {m.mean_gap:.3g} | {m.max_gap:.3g} | {m.routes_differing:.1%}"
    print(f"| {dtype} | {mode} | {m.tokens:,} | {gaps} |", flush=True)


def train(client: SamplerClient, model: Any, batches: list[Batch], args: argparse.Namespace) -> int:
    """The number of log-probabilities, over all steps, that differed in any bit."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    print("\n| Steps and syncs | Tokens | That differ in any bit | Mean change by the step |")
    print("|---|---|---|---|")
    total, change = 0, 0.0
    for step in range(args.steps + 1):
        differing = tokens = 0
        for batch in batches:
            logprobs = exact_logprobs(model, batch).logprobs
            differing += int((logprobs.view(torch.int32) != batch.logprobs.view(torch.int32)).sum())
            tokens += int(batch.completion_mask.sum())
            (logprobs * torch.randn_like(logprobs[:, :1])).mean().backward()
        print(f"| {step} | {tokens:,} | {differing} | {change:.2g} |", flush=True)
        total += differing
        if step < args.steps:
            optimizer.step()
            optimizer.zero_grad()
            change = compare(model, batches[0], "exact").mean_gap  # Shows that the weights moved.
            client.sync_weights(model)
            batches = sample(client, step + 1, args)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--data", default="openai/gsm8k:main", help="hub NAME[:CONFIG], or a file")
    parser.add_argument("--random-weights", action="store_true", help="and random prompts")
    parser.add_argument("--layers", type=int, help="with --random-weights, keep only this many")
    parser.add_argument("--expert-dtype", choices=list(EXPERT_FORMATS), default="auto")
    parser.add_argument("--steps", type=int, default=0, help="taken in the last trainer dtype")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--kv-tokens", type=int, default=8192)
    parser.add_argument("--micro-batch", type=int, default=4)
    parser.add_argument("--trainer-dtypes", nargs="+", default=["bfloat16", "float32"])
    args = parser.parse_args()
    if args.layers and not args.random_weights:
        parser.error("--layers needs --random-weights")
    if args.steps and not GPU:
        parser.error("--steps needs a GPU, as exact mode does")

    config = AutoConfig.from_pretrained(args.model)
    keep_layers(vars(config), args.layers)
    with start_sampler(config, args) as client:
        status, layers = client.status(), config.num_hidden_layers
        print(f"{args.model}, {layers} layers, {status.expert_dtype} experts, on {status.device}")
        print("| Trainer | Mode | Tokens | KL | Mean gap | Largest gap | Routes that differ |")
        print("|---|---|---|---|---|---|---|")
        batches: list[Batch] = []
        for dtype in args.trainer_dtypes:
            model = load_model(config, dtype, args)
            if args.random_weights:
                client.sync_weights(model)
            batches = batches or sample(client, 0, args)
            report(model, batches, dtype, "plain")
            report(model, batches, dtype, "replay")
            if GPU:
                with make_exact(model, dtype=torch.bfloat16, expert_dtype=status.expert_dtype):
                    report(model, batches, dtype, "exact")
        if args.steps:
            with make_exact(model, dtype=torch.bfloat16, expert_dtype=status.expert_dtype):
                if differing := train(client, model, batches, args):
                    sys.exit(f"{differing} log-probabilities differed from the sampler's")


if __name__ == "__main__":
    main()
