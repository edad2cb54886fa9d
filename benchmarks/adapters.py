"""Times LoRA adapters through gRPC, on random weights: a sync, and a workload spread over several.

    python -m benchmarks.adapters benchmarks/models/qwen3-30b-a3b
    python -m benchmarks.adapters benchmarks/models/qwen3-30b-a3b --experts --layers 16

The folder needs only a config.json. Prints one JSON line per figure. Unknown flags go to
`moe-sampler serve`. The base runs on the same server, so it already pays for the reserved room:
benchmarks/rollout.py times it without.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import workloads
from benchmarks.shapes import shape_name, shortened
from benchmarks.timing import sampler_timer
from trainer_bridge import SamplerClient

Figure = dict[str, Any]


def random_adapter(folder: str, rank: int, experts: bool) -> Any:
    """A PEFT model on attention's linear layers, whose base has shapes but no memory.

    It is in float32 on the GPU, as in a trainer. With experts it takes gigabytes that the sampler
    needs, so it is then in bfloat16 on the host.
    """
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        linear = (name for name, layer in base.named_modules() if type(layer) is torch.nn.Linear)
        config = LoraConfig(
            r=rank,
            lora_alpha=rank,
            target_modules=[name for name in linear if "_attn." in name],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"] if experts else None,
        )
        model = get_peft_model(base, config)
    device = "cuda" if torch.cuda.is_available() and not experts else "cpu"
    for name, layer in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            layer.to(torch.bfloat16 if experts else torch.float32).to_empty(device=device)
            # Small enough to leave the routing as even as the base's.
            layer.weight.data.uniform_(-0.005, 0.005)
    return model


def time_syncs(client: SamplerClient, names: list[str], model: Any) -> Figure:
    """Whole `sync_adapter` calls, one for each name, after one that warms up."""
    reports = []
    for name in names[0], *names:
        client.sync_adapter(name, model)
        assert client.last_sync
        reports.append(client.last_sync)
    first, *timed = reports
    return {
        "mb": round(first.weight_bytes / 1e6, 1),
        "seconds": round(statistics.median(report.seconds for report in timed), 4),
        "all_seconds": [round(report.seconds, 4) for report in reports],
        "paused_seconds": round(statistics.median(report.paused_seconds for report in timed), 4),
    }


def figures(folder: str, args: argparse.Namespace, flags: list[str]) -> Iterator[Figure]:
    model, run = random_adapter(folder, args.rank, args.experts), args.run
    room = ["--max-adapters", str(args.adapters), "--max-adapter-rank", str(args.rank)]
    room += ["--adapter-experts"] * args.experts
    names = [f"adapter-{index}" for index in range(args.adapters)]
    with sampler_timer(folder, [*flags, *room], run.longest) as timer:
        yield {"figure": "sync"} | timer.setting | time_syncs(timer.client, names, model)
        base: Figure = timer.time_run(run, args.repeats)
        yield {"figure": "base"} | timer.setting | base
        adapted: Figure = timer.time_run(run, args.repeats, names)
        share = round(min(base["seconds"]) / min(adapted["seconds"]), 3)
        yield {"figure": "adapters", "share_of_base": share} | timer.setting | adapted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--layers", type=int, help="fewer layers than the model has")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--experts", action="store_true", help="adapt the stacked experts too")
    parser.add_argument("--run", type=workloads.run, default="grpo", help=workloads.RUN_HELP)
    parser.add_argument("--repeats", type=int, default=1)
    args, flags = parser.parse_known_args()
    if min(args.adapters, args.rank, args.repeats) < 1:
        parser.error("--adapters, --rank and --repeats must be at least 1")

    setting = {name: getattr(args, name) for name in ("adapters", "rank", "experts")}
    setting["model"] = shape_name(args.model, args.layers)
    with shortened(args.model, args.layers) as folder:
        for figure in figures(folder, args, flags):
            print(json.dumps(figure | setting), flush=True)


if __name__ == "__main__":
    main()
