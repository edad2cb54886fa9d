"""How far a transformers trainer's log-probabilities are from the sampler's, on the same weights.

python -m benchmarks.mismatch ibm-granite/granite-3.1-1b-a400m-instruct
"""

import argparse
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from examples.local_sampler import local_sampler
from examples.problems import read_problems
from trainer_bridge import (
    Mismatch,
    Rollout,
    SamplerClient,
    collate,
    measure_mismatch,
    replay_routes,
    token_logprobs,
)


class WidenedProducts(TorchFunctionMode):
    """Bfloat16 products as a GPU makes them, summed in float32 and rounded once.

    Torch does the same on a CPU without bfloat16 instructions, but seven times slower.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear:
            wide: list[Any] = [x if x is None else x.float() for x in args]
            return linear(*wide).to(args[0].dtype)
        return func(*args, **kwargs or {})


def sample(args: argparse.Namespace) -> list[Rollout]:
    problems = read_problems(args.data)[: args.prompts]
    flags = ["--dtype", "bfloat16", "--kv-tokens", str(args.kv_tokens), "--max-model-len", "2048"]
    with local_sampler(args.model, *flags) as address, SamplerClient(address) as client:
        groups = client.generate(
            [[{"role": "user", "content": problem.question}] for problem in problems],
            n=args.samples,
            max_new_tokens=args.max_new_tokens,
            seed=0,
            routes=True,
        )
    return [rollout for group in groups for rollout in group]


@torch.no_grad()
def compare(model: Any, rollouts: list[Rollout], *, replay: bool) -> Mismatch:
    batch = collate(rollouts).to(model.device)
    products = WidenedProducts() if model.device.type == "cpu" else nullcontext()
    with products, replay_routes(model, batch.routes, force=replay) as choices:
        logprobs = token_logprobs(model(**batch.model_inputs()).logits, batch)
    return measure_mismatch(logprobs, batch, router_choices=choices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--data", default="openai/gsm8k:main", help="hub NAME[:CONFIG], or a file")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--kv-tokens", type=int, default=8192)
    parser.add_argument("--micro-batch", type=int, default=4)
    parser.add_argument("--trainer-dtypes", nargs="+", default=["bfloat16", "float32"])
    args = parser.parse_args()

    rollouts, size = sample(args), args.micro_batch
    parts = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
    print("| Trainer | Experts | Tokens | KL | Mean gap | Largest gap | Routes that differ |")
    print("|---|---|---|---|---|---|---|")
    for dtype in args.trainer_dtypes:
        model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        if torch.cuda.is_available():
            model.cuda()
        else:
            model.set_experts_implementation("eager")
        for name, replay in [("its own", False), ("replayed", True)]:
            m = Mismatch.combine(compare(model, part, replay=replay) for part in parts)
            print(
                f"| {dtype} | {name} | {m.tokens:,} | {m.kl:.2e} | {m.mean_gap:.4f} "
                f"| {m.max_gap:.3f} | {m.routes_differing:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
