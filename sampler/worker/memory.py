"""How large the KV cache can be."""

import torch

from sampler.errors import StartupError
from sampler.host_memory import available_host_bytes
from sampler.options import EngineOptions
from sampler.worker.runner import ModelRunner
from sampler_kernels.operands import PAGE

GIB = 2**30


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return available_host_bytes()


def choose_kv_tokens(options: EngineOptions, runner: ModelRunner) -> int:
    """A whole number of pages, in tokens that every layer holds."""
    cache = runner.kv_cache
    free, token_bytes = free_bytes(runner.device), cache.token_bytes
    reserved = cache.reserved_tokens * token_bytes
    if options.kv_tokens:
        tokens = -(-options.kv_tokens // PAGE) * PAGE
        if (needed := tokens * token_bytes + reserved) > free:
            raise StartupError(
                f"too little memory: --kv-tokens {options.kv_tokens} takes "
                f"{needed / GIB:.1f} GiB, and {free / GIB:.1f} GiB is free"
            )
        return tokens
    if runner.device.type == "cuda":
        total = torch.cuda.mem_get_info(runner.device)[1]
        budget = free - int((1 - options.memory_fraction) * total) - runner.graph_bytes()
    else:
        budget = free // 4
    budget -= reserved
    if budget < PAGE * token_bytes:
        raise StartupError(
            f"too little memory: {free / GIB:.1f} GiB is free after loading, which leaves no KV "
            f"pool within --memory-fraction {options.memory_fraction}; raise it or set --kv-tokens"
        )
    usable = runner.limits.draws * (
        -(-runner.limits.length // PAGE) * PAGE + 3 * cache.state_tokens
    )
    return min(budget // token_bytes, usable, cache.max_tokens) // PAGE * PAGE
