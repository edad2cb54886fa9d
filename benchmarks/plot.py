"""Draw the throughput plot of docs/measurements/rollouts.md from the benchmarks' JSON lines.

python -m benchmarks.plot benchmarks/results/rollouts-h100.jsonl docs/measurements/throughput.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import workloads
from benchmarks.roofline import ceiling
from sampler.model.checkpoint import Checkpoint
from sampler_kernels.formats import EXPERT_FORMATS

MODEL = "qwen3-30b-a3b"


def main(results: Path, picture: Path) -> None:
    runs = [json.loads(line) for line in results.read_text().splitlines()]
    runs = [run for run in runs if run["model"] == MODEL and run.get("top_p", 1) == 1]
    runs = [run for run in runs if run.get("expert_dtype") not in EXPERT_FORMATS]
    spec = Checkpoint(str(Path(__file__).parent / "models" / MODEL)).spec
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, 3, figsize=(9, 2.8), layout="constrained")
    for panel, name in zip(panels, workloads.REFERENCE, strict=True):
        own = [run for run in runs if run["workload"] == name]
        speeds = {
            engine: max(run["best_tokens_per_s"] for run in own if run["engine"] == engine)
            for engine in sorted({run["engine"] for run in own}, reverse=True)
        }
        speeds["ceiling"] = ceiling(spec, name)
        bars = panel.bar(list(speeds), list(speeds.values()), color=["#888", "#26a", "#ddd"])
        panel.bar_label(bars, fmt="{:,.0f}")
        panel.set(title=name, yticks=[], ylim=(0, 1.12 * speeds["ceiling"]))
        panel.spines[["left", "right", "top"]].set_visible(False)
    figure.suptitle(
        f"Completion tokens per second: {MODEL} shape, random weights, {runs[0]['gpu']}"
    )
    figure.savefig(picture)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
