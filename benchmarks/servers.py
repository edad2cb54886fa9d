"""Real server processes on the CPU, for benchmarks that measure all but the model."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_TINY = Path(__file__).parent / "models" / "tiny" / "config.json"
VOCAB_SIZE: int = json.loads(_TINY.read_text())["vocab_size"]


def tiny_model(seed: int = 0) -> Any:
    """A Qwen3 MoE in which every weight moves the output."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(_TINY)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.state_dict().items():
        mean, std = (1, 0.2) if "norm" in name else (0, weight.shape[-1] ** -0.5)
        weight.normal_(mean, std, generator=generator)
    return model


@contextmanager
def serving(
    folder: str, *flags: object, command: Sequence[str] = (), **variables: str
) -> Iterator[tuple[str, int]]:
    """A server on loopback and on the CPU: its address and its process id."""
    arguments = ["serve", folder, "--port", 0, "--device", "cpu", "--log-interval", 0, *flags]
    with subprocess.Popen(
        [*(command or (sys.executable, "-m", "sampler.cli")), *map(str, arguments)],
        stdout=subprocess.PIPE,
        text=True,
        env={"OMP_NUM_THREADS": "1", **os.environ, **variables},
    ) as process:
        try:
            assert process.stdout
            if not (announcement := process.stdout.readline()):
                raise SystemExit("The server did not start")
            yield announcement.split()[-1], process.pid
        finally:
            process.terminate()


def gpu_name() -> str:
    """Asked of the driver, so that this process takes none of the GPU's memory."""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).splitlines()[0]
