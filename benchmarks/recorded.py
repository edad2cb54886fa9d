"""Times recorded rollouts through gRPC, with routes: random weights and replayed text.

    python -m benchmarks.recorded MODEL_FOLDER FILE [--layers N] [FLAGS]

MODEL_FOLDER needs only a config.json. FLAGS go to `serve`. All episodes start at once, and each
sends its next turn as soon as its last one ends. Prints one JSON line.
"""

import argparse
import asyncio
import json
import time
from pathlib import Path

from benchmarks import replaying
from benchmarks.recordings import Call, first_calls, read_groups
from benchmarks.servers import gpu_name
from benchmarks.shapes import shape_name, shortened
from examples.local_sampler import local_sampler
from trainer_bridge import AsyncSamplerClient

_OTHER_PROCESSES = "--replicas", "--expert-parallel", "--ray-address"


async def replay(
    address: str, calls: list[Call], stop_token: int, max_new_tokens: int
) -> dict[str, object]:
    tokens = sent = 0

    async def send(call: Call) -> None:
        nonlocal tokens, sent
        sent += 1
        async for rollout in client.stream(
            [call.prompt],
            n=len(call.replies),
            max_new_tokens=max_new_tokens,
            seed=[call.seed],
            stop_token_ids=[stop_token],
            ignore_eos=True,
            routes=True,
        ):
            if rollout.token_ids != call.replies[rollout.sample_index]:
                raise RuntimeError(
                    f"a rollout differs from its recording: {len(rollout.token_ids)} tokens, "
                    f"ended by {rollout.finish_reason} {rollout.error}"
                )
            tokens += len(rollout.token_ids)
            if next_turn := call.next_turns[rollout.sample_index]:
                tasks.create_task(send(next_turn))

    async with AsyncSamplerClient(address) as client:
        limit = (await client.status()).max_model_len
        turns = [turn for call in calls for turn in call.with_later_turns()]
        needed = max(len(turn.prompt) + len(reply) for turn in turns for reply in turn.replies)
        if needed > limit:
            raise SystemExit(f"An episode has {needed} tokens, but --max-model-len is {limit}")
        # No recorded prompt starts with the stop token, so the prefix cache stays cold.
        await client.generate([[stop_token] * 16], n=8, max_new_tokens=8, seed=0, routes=True)
        before, start = await client.status(), time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for call in calls:
                tasks.create_task(send(call))
        seconds, after = time.perf_counter() - start, await client.status()
    return {
        "gpu": gpu_name() if after.device == "cuda" else "none",
        "expert_dtype": after.expert_dtype,
        "calls": sent,
        "tokens": tokens,
        "seconds": round(seconds, 2),
        "tokens_per_s": round(tokens / seconds),
        "recomputed_share": round((after.recomputed_tokens - before.recomputed_tokens) / tokens, 4),
        "bit_exact": after.bit_exact,
        "kv_tokens": after.kv_tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("model", type=Path)
    parser.add_argument("file", type=Path, help=".jsonl.gz, or Parquet from save_rollouts")
    parser.add_argument("--layers", type=int)
    parser.add_argument(
        "--max-new-tokens",
        type=int,
        help="of every call (default: the longest reply, rounded up to a power of two)",
    )
    args, flags = parser.parse_known_args()
    for flag in flags:
        if flag.partition("=")[0] in _OTHER_PROCESSES:
            parser.error(f"{flag} is not supported: text is replayed in one process only")
    if args.max_new_tokens is not None and args.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    try:
        groups = read_groups(args.file)
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"cannot replay {args.file}: {error}")

    longest = max(len(new) for group in groups for episode in group for _, new in episode)
    max_new_tokens = args.max_new_tokens or 1 << (longest - 1).bit_length()
    stop_token = json.loads((args.model / "config.json").read_bytes())["vocab_size"] - 1
    calls = first_calls(groups, stop_token, max_new_tokens)
    with shortened(args.model, args.layers) as folder:
        replaying.write_table(folder, (turn for call in calls for turn in call.with_later_turns()))
        with local_sampler(
            folder, "--random-weights", *flags, module=replaying.__name__
        ) as address:
            result = asyncio.run(replay(address, calls, stop_token, max_new_tokens))
    setting = {
        "engine": "moe-sampler",
        "model": shape_name(args.model, args.layers),
        "workload": args.file.name.partition(".")[0],
        "max_new_tokens": max_new_tokens,
    }
    print(json.dumps(setting | result))


if __name__ == "__main__":
    main()
