"""How large the KV pool can be."""

import psutil
import torch

from sampler.errors import StartupError
from sampler.options import EngineOptions
from sampler.runtime.runner import Runner
from sampler_kernels.operands import PAGE

GIB = 2**30


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def pool_pages(options: EngineOptions, runner: Runner) -> int:
    free = free_bytes(runner.device)
    if options.kv_tokens:
        pages = -(-options.kv_tokens // PAGE)
        if pages * runner.page_bytes > free:
            raise StartupError(
                f"too little memory: --kv-tokens {options.kv_tokens} takes "
                f"{pages * runner.page_bytes / GIB:.1f} GiB, and {free / GIB:.1f} GiB is free"
            )
        return pages
    if runner.device.type == "cuda":
        total = torch.cuda.mem_get_info(runner.device)[1]
        budget = free - int((1 - options.memory_fraction) * total) - runner.graph_bytes()
    else:
        budget = free // 4
    if budget < runner.page_bytes:
        raise StartupError(
            f"too little memory: {free / GIB:.1f} GiB is free after loading, which leaves no KV "
            f"pool within --memory-fraction {options.memory_fraction}; raise it or set --kv-tokens"
        )
    limits = runner.limits
    indexable = 2**30 // (PAGE * runner.decoder.spec.kv_heads)
    return min(budget // runner.page_bytes, limits.draws * -(-limits.length // PAGE), indexable)
