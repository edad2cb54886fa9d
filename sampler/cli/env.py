"""Print the hardware and software that a performance report should name."""

import argparse
import os
import platform
import shutil
import subprocess
from importlib import metadata

PACKAGES = ("moe-sampler", "torch", "triton", "transformers", "grpcio", "protobuf", "numpy")
VARIABLE_PREFIXES = ("CUDA_", "NCCL_", "OMP_", "PYTORCH_", "TRITON_", "MOE_SAMPLER_TUNING")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no flags."""


def run(args: argparse.Namespace) -> int:
    import psutil
    import torch

    from sampler_kernels import tiles

    facts: dict[str, object] = {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cpu": f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        **{package: version(package) for package in PACKAGES},
        "torch built for": torch.version.cuda or torch.version.hip or "cpu",
    }
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        facts[f"gpu {index}"] = (
            f"{gpu.name}, capability {gpu.major}.{gpu.minor}, "
            f"{gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 2**30:.1f} GiB"
        )
    if torch.cuda.is_available():
        tables = [str(path) for path in tiles.table_paths(tiles.current_gpu()) if path.exists()]
        facts["tuning tables"] = ", ".join(tables) or "none; `moe-sampler tune` makes one"
    else:
        facts["gpu"] = "none"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version,power.limit,clocks.max.sm"]
        answer = subprocess.run([*query, "--format=csv,noheader"], capture_output=True, text=True)
        facts["driver, power, clock"] = "; ".join(answer.stdout.splitlines())
    facts |= {
        name: value for name, value in os.environ.items() if name.startswith(VARIABLE_PREFIXES)
    }
    for name, value in facts.items():
        print(f"{name}: {value}")
    return 0


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
