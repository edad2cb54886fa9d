"""Exact mode beside stock transformers: time, memory and gradient error. Needs a GPU.

    python -m benchmarks.exact benchmarks/models/qwen3-30b-a3b --layers 6

Weights and tokens are random. A pass is forward, a loss on the completions' log-probabilities,
and backward. Rows have equal lengths, so stock attention needs no mask and takes its fastest path.
"""

import argparse
import inspect
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import keep_layers
from benchmarks.workloads import weight_distribution
from sampler_specs.reading import read_spec
from trainer_bridge import Batch, Rollout, collate, exact_logprobs, make_exact, replay_routes

Forward = Callable[[Any, Batch], Tensor]


def random_model(config: Any, dtype: torch.dtype) -> Any:
    """The same bfloat16 values whatever the dtype."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        values = torch.empty_like(weight, dtype=torch.bfloat16)
        weight.detach().copy_(values.normal_(*weight_distribution(name, config)))
    return model.train()


def random_batch(model: Any, rows: int, prompt: int, new: int) -> Batch:
    rng = np.random.default_rng(0)
    rollouts = [
        Rollout(
            prompt_ids=ids[:prompt],
            token_ids=ids[prompt:],
            logprobs=-rng.random(new, np.float32),
            versions=np.zeros(new, np.int64),
            finish_reason="length",
        )
        for ids in rng.integers(model.config.vocab_size, size=(rows, prompt + new)).tolist()
    ]
    return collate(rollouts).to(model.device)


def stock(model: Any, batch: Batch) -> Tensor:
    kept = batch.model_inputs()["logits_to_keep"]
    logits = model(batch.input_ids, logits_to_keep=kept, use_cache=False).logits[:, :-1]
    targets = batch.input_ids[:, 1 - kept :].flatten()
    return -functional.cross_entropy(logits.float().flatten(0, 1), targets, reduction="none")


def exact(model: Any, batch: Batch) -> Tensor:
    return exact_logprobs(model, batch).logprobs[batch.completion_mask]


def run_pass(model: Any, batch: Batch, forward: Forward) -> None:
    model.zero_grad()
    advantages = batch.logprobs[batch.completion_mask] + 0.5
    with nullcontext() if batch.routes is None else replay_routes(model, batch.routes):
        (forward(model, batch) * advantages).mean().backward()


def cost(model: Any, batch: Batch, forward: Forward, repeats: int) -> tuple[float, float]:
    """Median milliseconds after two passes of warm-up, and peak GiB with weights and gradients."""
    times = []
    for _ in range(2 + repeats):
        model.zero_grad()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        run_pass(model, batch, forward)
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[2:]), torch.cuda.max_memory_allocated() / 2**30


def compare_costs(model: Any, args: argparse.Namespace) -> None:
    print("| Rows x tokens | Checkpointing | Stock experts | Stock | Exact | Time | Memory |")
    print("|---|---|---|---|---|---|---|")
    for rows, checkpointing in [*((rows, False) for rows in args.rows), (args.rows[-1], True)]:
        batch = random_batch(model, rows, args.prompt_tokens, args.new_tokens)
        if checkpointing:
            model.gradient_checkpointing_enable()
        costs = {}
        for name in args.experts:
            model.set_experts_implementation(name)
            costs[name] = cost(model, batch, stock, args.repeats)
        fastest = min(costs, key=costs.__getitem__)
        with make_exact(model):
            theirs, ours = costs[fastest], cost(model, batch, exact, args.repeats)
        others = "".join(f", {n} {c[0]:.0f} ms" for n, c in costs.items() if n != fastest)
        print(
            f"| {rows} x {batch.input_ids.shape[1]} | {'on' if checkpointing else 'off'} "
            f"| {fastest}{others} | {theirs[0]:.0f} ms, {theirs[1]:.1f} GiB "
            f"| {ours[0]:.0f} ms, {ours[1]:.1f} GiB "
            f"| {ours[0] / theirs[0]:.2f} | {ours[1] / theirs[1]:.2f} |",
            flush=True,
        )
    model.gradient_checkpointing_disable()


def torch_delta_rule(model: Any) -> AbstractContextManager[object]:
    """Bypasses flash-linear-attention, whose float32 products are too coarse for a reference."""
    module, name = inspect.getmodule(model), "torch_chunk_gated_delta_rule"
    if not hasattr(module, name):
        return nullcontext()
    return patch.object(module, name, inspect.unwrap(getattr(module, name)))


def compare_gradients(model: Any, batch: Batch) -> None:
    """Both replay the float32 model's routes, since one other expert outweighs all rounding."""
    wide = random_model(model.config, torch.float32)
    spec = read_spec(model.config)
    free = batch.input_ids.new_full((*batch.input_ids.shape, len(spec.moe_layers), spec.top_k), -1)
    with torch_delta_rule(wide), replay_routes(wide, free) as routes:
        run_pass(wide, batch, stock)
    truths = [weight.grad for weight in wide.parameters()]
    del wide

    def errors(forward: Forward) -> Tensor:
        run_pass(model, replace(batch, routes=routes), forward)
        pairs = zip(model.parameters(), truths, strict=True)
        return torch.stack([(weight.grad - truth).norm() / truth.norm() for weight, truth in pairs])

    theirs = errors(stock)
    with make_exact(model):
        ours = errors(exact)
    kinds = [
        name.split(".", 3)[-1] if "layers" in name else name for name, _ in model.named_parameters()
    ]
    print("| Parameter | Stock error | Exact error | Worst layer's ratio |\n|---|---|---|---|")
    for kind in dict.fromkeys(kinds):
        at = [index for index, name in enumerate(kinds) if name == kind]
        worst = (ours[at] / theirs[at]).max()
        print(f"| {kind} | {theirs[at].mean():.2%} | {ours[at].mean():.2%} | {worst:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder; only its config is read")
    parser.add_argument("--layers", type=int, help="keep only this many")
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--experts", nargs="+", default=["grouped_mm"], help="stock ones to try")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    config = AutoConfig.from_pretrained(args.model)
    keep_layers(vars(config), args.layers)
    print(f"{args.model}, {config.num_hidden_layers} layers, {torch.cuda.get_device_name()}")
    if read_spec(config).delta:
        print("Fast kernels:", [name for name in ("fla", "causal_conv1d") if find_spec(name)])
    model = random_model(config, torch.bfloat16)
    compare_costs(model, args)
    model.zero_grad()
    model.set_experts_implementation("grouped_mm")
    compare_gradients(model, random_batch(model, args.rows[0], args.prompt_tokens, args.new_tokens))


if __name__ == "__main__":
    main()
