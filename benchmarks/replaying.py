"""`moe-sampler serve`, with each draw replaced by a recorded token. For benchmarks only.

The draw is made in full, and then its key is looked up in a table on the device. So nothing that
plans a step knows a token sooner than it would otherwise. Log-probabilities stay those of the
discarded draws.
"""

import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.recordings import Call
from sampler.scheduling.plan import draw_keys
from sampler.scheduling.sequence import sample_key

_TABLE = "recorded.npz"


def write_table(model_folder: str, calls: Iterable[Call]) -> None:
    keys, tokens = [], []
    for call in calls:
        for sample, episode in enumerate(call.episodes):
            key, length = sample_key(call.seed, sample), len(call.prompt)
            for given, reply in episode:
                positions = length + len(given) + np.arange(len(reply), dtype=np.int32)
                keys.append(draw_keys(np.array([key], np.uint64), positions))
                tokens += reply
                length += len(given) + len(reply)
    order = np.argsort(flat := np.concatenate(keys))
    np.savez(Path(model_folder, _TABLE), keys=flat[order], tokens=np.array(tokens, np.int32)[order])


def main() -> int:
    import torch

    from sampler.cli.main import main as command_line
    from sampler.worker import startup
    from sampler_kernels.backends import Kernels, select_kernels
    from sampler_kernels.operands import Drawn, Draws

    table = np.load(Path(sys.argv[2], _TABLE))

    def replaying_kernels(device: torch.device, *args: Any, **options: Any) -> Kernels:
        kernels = select_kernels(device, *args, **options)
        keys, tokens = (torch.from_numpy(table[name]).to(device) for name in ("keys", "tokens"))

        def sample(logits: torch.Tensor, draws: Draws, truncate: bool) -> Drawn:
            drawn = kernels.sample(logits, draws, truncate)
            at = torch.searchsorted(keys, draws.keys).clamp_(max=len(keys) - 1)
            return drawn._replace(tokens=tokens[at].where(keys[at] == draws.keys, drawn.tokens))

        return replace(kernels, sample=sample)

    vars(startup)["select_kernels"] = replaying_kernels
    return command_line(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
