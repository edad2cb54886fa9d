"""What FP8 experts cost in KL: rollouts from a bfloat16 sampler, scored by one with FP8 experts.

    python -m benchmarks.fp8_kl ibm-granite/granite-3.1-1b-a400m-instruct

The first sampler scores its own rollouts too. On a GPU that gap is 0; on a CPU it is the rounding
noise that the FP8 rows contain as well.
"""

import argparse
from dataclasses import replace

from examples.local_sampler import local_sampler
from examples.problems import read_problems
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
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    args = parser.parse_args()

    problems = read_problems(args.data)[: args.prompts]
    prompts = [[{"role": "user", "content": problem.question}] for problem in problems]
    flags = ["--dtype", "bfloat16", "--kv-tokens", "8192", "--max-model-len", "2048"]
    rollouts: list[Rollout] = []
    print("| Experts | Routes | Tokens | KL | Mean gap | Largest gap | Routes that differ |")
    print("|---|---|---|---|---|---|---|")
    for more in ([], ["--expert-dtype", "fp8"]):
        with local_sampler(args.model, *flags, *more) as address, SamplerClient(address) as client:
            if not rollouts:
                groups = client.generate(
                    prompts, max_new_tokens=args.max_new_tokens, seed=0, routes=True
                )
                rollouts = [group[0] for group in groups]
            for replay in (False, True):
                m = rescore(client, rollouts, replay)
                print(
                    f"| {client.status().expert_dtype} | {'replayed' if replay else 'free'} "
                    f"| {m.tokens:,} | {m.kl:.3g} | {m.mean_gap:.3g} | {m.max_gap:.3g} "
                    f"| {m.routes_differing:.1%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
