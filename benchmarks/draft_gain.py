"""Tokens a step with drafts, when a real checkpoint samples at temperature 1.

    python -m benchmarks.draft_gain MODEL QUESTIONS.jsonl [--prompts N] [FLAGS]

Each line of the file has a "question", as GSM8K's do. FLAGS go to `serve`.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

from examples.local_sampler import local_sampler
from trainer_bridge import SamplerClient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("model")
    parser.add_argument("questions", type=Path)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    args, flags = parser.parse_known_args()
    with args.questions.open(encoding="utf-8-sig") as lines:
        questions = [json.loads(line)["question"] for line in islice(lines, args.prompts)]
    chats = [[{"role": "user", "content": question}] for question in questions]

    with local_sampler(args.model, *flags) as address, SamplerClient(address) as client:
        client.generate(chats, n=args.samples, max_new_tokens=args.max_new_tokens, seed=0)
        status = client.status()
    steps = status.generated_tokens - status.accepted_tokens
    result = {
        "tokens": status.generated_tokens,
        "tokens_per_step": round(status.generated_tokens / steps, 2),
        "rows_per_step": round(1 + status.drafted_tokens / steps, 2),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
