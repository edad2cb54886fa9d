"""Compiles the real models' kernels for a GPU that is not there: `python -m ... sm_100`.

Prints each kernel's name, shared memory, tensor memory, and the bound that tile choice assumed for
that. A program's memory depends on its tile, so one launch is compiled for each kind and tile.
"""

import json
import sys
from pathlib import Path

import torch
import triton

from sampler.model.checkpoint import Checkpoint
from sampler.model.gemms import head_gemm, layer_gemms
from sampler_kernels import attention, experts, launch, linear, router, tiles
from sampler_kernels.formats import EXPERT_FORMATS, format_named
from sampler_kernels.operands import PAGE, AttentionBatch, AttentionExtras, ExpertExtras, Routing
from tests.kernels.cross_compile import pretend, run_delta, run_latent
from tests.kernels.targets import TARGETS

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"


def new(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_gemm(spec, gemm, tokens, tile, out_dtype):
    width = gemm.cols * (1 + gemm.gated)
    if gemm.experts == 1:
        x, weight = new(tokens, gemm.depth), new(width, gemm.depth)
        return linear.linear(x, weight, gated=gemm.gated, dtype=out_dtype, tile=tile)
    x = new(tokens, gemm.depth) if gemm.gated else new(tokens, gemm.top_k, gemm.depth)
    weight, scales = gemm.format.pack(new(gemm.experts, width, gemm.depth))
    bias = new(gemm.experts, width) if spec.names.expert_biases else None
    extras = ExpertExtras(bias, bias, scales, scales, spec.activation)
    ints, gates = new(gemm.experts, dtype=torch.int32), new(tokens, gemm.top_k, dtype=torch.float32)
    routing = Routing(ints, gates, ints, ints)
    return experts.grouped_gemm(x, routing, weight, extras, gated=gemm.gated, tile=tile)


def run_attention(spec, layer):
    cache, ids = new(2, spec.kv_heads, PAGE, spec.head_dim), new(8, dtype=torch.int32)
    extras = AttentionExtras(
        layer.window, layer.chunk, new(spec.heads) if spec.names.sinks else None
    )
    queries, batch = new(8, spec.heads, spec.head_dim), AttentionBatch(None, ids, ids)
    attention.attention(queries, cache, cache, batch, spec.attention_scale, extras)


def run_router(spec, tokens):
    weight = new(spec.num_experts, spec.hidden_size, dtype=torch.float32)
    routes, slots = new(tokens, spec.top_k, dtype=torch.int16), new(tokens, dtype=torch.int32)
    router.route(new(tokens, spec.hidden_size), weight, routes, slots, spec.gating)


def launches():
    """Each distinct launch, by a description of it."""
    found = {}
    for folder in sorted(set(MODELS.iterdir()) - {MODELS / "tiny"}):
        spec = Checkpoint(str(folder)).spec
        gemms = {g: None for name in EXPERT_FORMATS for g in layer_gemms(spec, format_named(name))}
        for gemm, out_dtype in (gemms | {head_gemm(spec): torch.float32}).items():
            for tokens in tiles.ROW_BUCKETS:
                tile = tiles.choose_tile(gemm, tokens, torch.bfloat16)
                kind = "experts" if gemm.experts > 1 else "head" if out_dtype else "linear"
                name = f"{kind}{' gated' * gemm.gated} {gemm.format.name} {tile}"
                found[name] = run_gemm, spec, gemm, tokens, tile, out_dtype
        if spec.latent:
            found["latent attention"] = run_latent, spec.latent.shape, spec.heads
        for layer in () if spec.latent else spec.attentions:
            found[f"attention {spec.head_dim} window {layer.window}"] = run_attention, spec, layer
        if spec.delta:
            found["delta rule"] = run_delta, spec.delta.shape, spec.kv_heads * PAGE * spec.head_dim
        for tokens in 1, 512, 8192:
            found[f"router {tokens}{' wide' * (spec.num_experts > 128)}"] = run_router, spec, tokens
    return found


if __name__ == "__main__":
    target = TARGETS[sys.argv[1]]
    pretend(target.backend, target.arch)
    for module in tiles, attention, experts:
        module.current_gpu = lambda: target.gpu
    compiled = []
    triton.knobs.compilation.listener = lambda *, metadata, **_: compiled.append(metadata)
    for name, (run, *arguments) in launches().items():
        with launch.compile_only(), launch.overlapped():
            run(*arguments)
        bound = target.gpu.tensor_columns
        if run is run_gemm:
            _, gemm, _, tile, _ = arguments
            bound = min(bound, tile.tensor_columns(gemm))
        for kernel in compiled:
            print(json.dumps([name, kernel["shared"], kernel.get("tmem_size") or 0, bound]))
        compiled.clear()
