"""The CPU path against transformers' `generate`, in one run, on a real checkpoint in float32.

    python -m benchmarks.cpu_generate MODEL QUESTIONS.jsonl

Each line of the file has a "question", as GSM8K's do. Both sides sample at temperature 1 with
EOS ignored; ours runs through gRPC and also returns log-probabilities and routes.
"""

import argparse
import json
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.local_sampler import local_sampler
from trainer_bridge import SamplerClient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("questions", type=Path)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, default=129)
    args = parser.parse_args()
    with args.questions.open(encoding="utf-8-sig") as lines:
        questions = [json.loads(line)["question"] for line in islice(lines, args.prompts)]
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in questions]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    prompts = [
        ids[real == 1] for ids, real in zip(batch.input_ids, batch.attention_mask, strict=True)
    ]
    tokens = len(prompts) * args.samples * args.new_tokens

    with (
        local_sampler(args.model, "--device", "cpu", "--dtype", "float32") as address,
        SamplerClient(address) as client,
    ):
        start = time.perf_counter()
        client.generate(
            prompts, n=args.samples, max_new_tokens=args.new_tokens, ignore_eos=True, routes=True
        )
        ours = tokens / (time.perf_counter() - start)

    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    start = time.perf_counter()
    model.generate(
        **batch, do_sample=True, temperature=1.0, top_k=0, num_return_sequences=args.samples,
        min_new_tokens=args.new_tokens, max_new_tokens=args.new_tokens,
    )  # fmt: skip
    theirs = tokens / (time.perf_counter() - start)
    result = {"tokens_per_s": ours, "transformers_tokens_per_s": theirs, "ratio": ours / theirs}
    print(json.dumps({name: round(value, 2) for name, value in result.items()}))


if __name__ == "__main__":
    main()
