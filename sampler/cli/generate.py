"""Print rollouts from a running server."""

import argparse
import json
import sys
from typing import Any

from sampler.cli.connect import add_connection_arguments, connection_options
from sampler_protos.errors import invalid
from trainer_bridge import SamplerClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--chat", action="store_true", help="send each prompt as a user's message")
    kind.add_argument("--ids", action="store_true", help="each prompt is token ids, as in 5,17,3")
    parser.add_argument("-n", type=int, default=1, help="samples per prompt")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--stop", action="append", default=[], help="a stop string; may repeat")
    parser.add_argument("--ignore-eos", action="store_true")
    parser.add_argument("--adapter", metavar="NAME", help="a LoRA adapter that the server has")
    parser.add_argument("--json", action="store_true", help="print whole rollouts, one per line")
    parser.add_argument("--routes", action="store_true", help="with their routes; implies --json")
    add_connection_arguments(parser)


def run(args: argparse.Namespace) -> int:
    prompts = [_prompt(text, args) for text in args.prompts]
    with SamplerClient(**connection_options(args)) as client:
        groups = client.generate(
            prompts,
            n=args.n,
            max_new_tokens=args.max_new_tokens,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k,
            seed=args.seed,
            stop=args.stop,
            ignore_eos=args.ignore_eos,
            routes=args.routes,
            progress=True,
            adapter=args.adapter,
        )
    rollouts = [rollout for group in groups for rollout in group]
    for rollout in rollouts:
        if args.json or args.routes:
            print(json.dumps(vars(rollout), default=lambda array: array.tolist()))
            continue
        print(
            f"# prompt {rollout.prompt_index}, sample {rollout.sample_index}: "
            f"{len(rollout.token_ids)} tokens, {rollout.finish_reason} {rollout.error}".rstrip(),
            file=sys.stderr,
        )
        ids = ",".join(map(str, rollout.token_ids))
        print(ids if rollout.text is None else rollout.text, flush=True)
    return int(any(rollout.finish_reason == "error" for rollout in rollouts))


def _prompt(text: str, args: argparse.Namespace) -> Any:
    if not args.ids:
        return [{"role": "user", "content": text}] if args.chat else text
    try:
        return [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise invalid(f"--ids takes integers, as in 5,17,3, not {text!r}") from None
