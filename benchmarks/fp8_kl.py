"""What expert formats cost in KL: one sampler's rollouts, scored by the same in each format.

    python -m benchmarks.fp8_kl ibm-granite/granite-3.1-1b-a400m-instruct [--expert-dtype bf12 ...]

All compute in float32 by default, so that the gap is the format's alone, without bfloat16's
rounding. `auto` changes no weight, so its rows show the noise between generating and scoring.
"""

import argparse
from dataclasses import replace

from examples.local_sampler import local_sampler
from examples.problems import read_problems
from sampler_kernels.formats import EXPERT_FORMATS
from trainer_bridge import Mismatch, Rollout, SamplerClient, collate, measure_mismatch


def rescore(client: SamplerClient, rollouts: list[Rollout], replay: bool) -> Mismatch:
    sequences = [[*r.prompt_ids, *r.token_ids] for r in rollouts]
    routes = [r.routes for r in rollouts if r.routes is not None]
    scores = client.score(sequences, routes=routes if replay else None)
    again = collate(
        replace(r, logprobs=s.logprobs[len(r.prompt_ids) - 1 :], routes=s.routes)
        for r, s in zip(rollouts, scores, strict=True)
    )
    return measure_mismatch(again.logprobs, collate(rollouts), router_choices=again.routes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--data", default="openai/gsm8k:main", help="hub NAME[:CONFIG], or a file")
    parser.add_argument("--prompts", type=int, default=12)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--dtype", default="float32", help="of every sampler")
    parser.add_argument("--expert-dtype", nargs="+", choices=list(EXPERT_FORMATS), default=["fp8"])
    args = parser.parse_args()

    problems = read_problems(args.data)[: args.prompts]
    prompts = [[{"role": "user", "content": problem.question}] for problem in problems]
    serve = [args.model, "--dtype", args.dtype, "--kv-tokens", "8192", "--max-model-len", "2048"]
    with local_sampler(*serve) as address, SamplerClient(address) as client:
        groups = client.generate(prompts, max_new_tokens=args.max_new_tokens, seed=0, routes=True)
    print("| Experts | Routes | Tokens | KL | Mean gap | Largest gap | Routes that differ |")
    print("|---|---|---|---|---|---|---|")
    for experts in args.expert_dtype:
        with (
            local_sampler(*serve, "--expert-dtype", experts) as address,
            SamplerClient(address) as client,
        ):
            for name in ("free", "replayed"):
                m = rescore(client, [group[0] for group in groups], replay=name == "replayed")
                gaps = f"{m.kl:.3g} | {m.mean_gap:.3g} | {m.max_gap:.3g}"
                row = f"{experts} | {name} | {m.tokens:,} | {gaps} | {m.routes_differing:.1%}"
                print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
