"""Builds reasoning.jsonl.gz and agent.jsonl.gz from checkouts of their public sources.

    python -m benchmarks.build_recordings TOKENIZER LRM_TOKEN_ECONOMY TAU_BENCH OUT_FOLDER

docs/measurements/rollouts.md names the sources, their commits and their licences.
"""

import argparse
import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any

Encode = Callable[[str], list[int]]
Record = dict[str, Any]

START, END = "<|im_start|>", "<|im_end|>"
REASONERS = {
    "minimax": "minimax-m1",
    "r17b": "deepseek-r1-distill-qwen-7b",
    "aime2023": "deepseek-r1-0528",
}
"""The model that is taken from each file."""
MIN_MEAN_CHARACTERS, MAX_COMPRESSION, MAX_TOKENS = 4000, 4.5, 8192
AGENT_TASKS = 24


def reasoning(source: Path, encode: Encode) -> Iterator[Record]:
    for name, model in REASONERS.items():
        path = source / "data" / f"output_queries_{name}.json"
        for result in json.loads(path.read_bytes())["results"]:
            if result["llm"] != model:
                continue
            texts = [
                f"<think>\n{(thinking or '').strip()}\n</think>\n\n{(answer or '').strip()}"
                for thinking, answer in zip(result["thinking"], result["output"], strict=True)
            ]
            # Text that compresses very well is a loop, which would flatter a drafter.
            compression = max(len(t.encode()) / len(zlib.compress(t.encode())) for t in texts)
            if mean(map(len, texts)) > MIN_MEAN_CHARACTERS and compression <= MAX_COMPRESSION:
                samples = [[{"given": [], "new": encode(t + END)[:MAX_TOKENS]}] for t in texts]
                yield {"prompt": encode(result["prompt"]), "samples": samples}


def agent(source: Path, encode: Encode) -> Iterator[Record]:
    trials = json.loads((source / "historical_trajectories" / "gpt-4o-airline.json").read_bytes())
    for task in range(AGENT_TASKS):
        chats = [trial["traj"] for trial in trials if trial["task_id"] == task]
        samples = [list(_turns(messages, encode)) for _, *messages in chats]
        yield {"prompt": encode(chats[0][0]["content"]), "samples": samples}


def _turns(messages: list[Record], encode: Encode) -> Iterator[Record]:
    given = ""
    for message in messages:
        text = message["content"] or ""
        if message["role"] != "assistant":
            given += START + text + END
            continue
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            text += f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
        yield {"given": encode(given + START), "new": encode(text + END)}
        given = ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a hub name or a folder")
    for name in ("lrm_token_economy", "tau_bench", "out_folder"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    args.out_folder.mkdir(parents=True, exist_ok=True)
    for build, source in (reasoning, args.lrm_token_economy), (agent, args.tau_bench):
        groups = list(build(source, encode))
        path = args.out_folder / f"{build.__name__}.jsonl.gz"
        path.write_bytes(gzip.compress("".join(json.dumps(g) + "\n" for g in groups).encode()))
        turns = [turn for group in groups for sample in group["samples"] for turn in sample]
        tokens = sum(len(turn["new"]) for turn in turns)
        print(f"{path}: {len(groups)} groups, {len(turns):,} turns, {tokens:,} new tokens")


if __name__ == "__main__":
    main()
