"""Compiles a step's kernels for a GPU that is not there: `python -m ... cuda 90`.

It runs in a process of its own, because the tests' process interprets kernels instead.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from sampler_kernels import (
    attention,
    combine,
    delta,
    drafts,
    experts,
    latent,
    launch,
    linear,
    lora,
    norm,
    rope,
    router,
    scan,
    suffix_match,
    top_logprobs,
)
from sampler_kernels.delta_plan import DeltaWeights, StateBatch, StateForm
from sampler_kernels.formats.bf12 import BF12
from sampler_kernels.formats.fp8 import FP8
from sampler_kernels.formats.mxfp4 import MXFP4
from sampler_kernels.lora_operands import ExpertAdapters, Lora
from sampler_kernels.operands import (
    PAGE,
    AttentionBatch,
    AttentionExtras,
    ClampedSwiglu,
    DraftBatch,
    Draws,
    ExpertExtras,
    HeadNorms,
    History,
    StepRows,
)
from sampler_kernels.tiles import Tile
from sampler_kernels.variants import DeltaShape, Gating, LatentShape, Rotation


def new(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def run_delta(shape, cell):
    ids, heads = new(8, dtype=torch.int32), new(shape.value_heads)
    weights = DeltaWeights(new(shape.channels, 1, shape.taps), heads, heads, new(shape.value_dim))
    batch = StateBatch(StateForm(shape, 2, 3), new(20, 1, cell), ids, ids, ids, 8)
    delta.delta_rule(new(8, shape.projected), weights, 1e-6, batch, 2)


def run_latent(shape, heads):
    ids, cache = new(8, dtype=torch.int32), new(2, 1, PAGE, shape.entry)
    up = new(heads * (shape.plain + shape.value), shape.rank)
    queries = new(8, heads * (shape.plain + shape.rotary))
    entries = new(8, shape.entry).tensor_split([shape.rank], 1)
    angles = new(8, shape.rotary)
    queries = latent.absorb_and_store(shape, queries, *entries, up, ids, ids, angles, cache)
    values, batch = cache[..., : shape.rank], AttentionBatch(None, ids, ids)
    latent.expand_values(shape, attention.attention(queries, cache, values, batch, 0.1), up)


def run_adapters(x, routing):
    ids, joined = new(len(x), dtype=torch.int32), Lora.empty(x, 1, 2, 40, 256, (256, 64, 64))
    addend = new(len(x), 384)
    lora.add_lora(addend, x, joined, lora.group_by_adapter(ids, 2))
    linear.linear(x, new(384, 256), gated=True, addend=addend)
    stacks = (Lora.empty(x, 60, 2, 8, inputs, [256]) for inputs in (256, 128))
    adapters = ExpertAdapters(ids, *stacks)
    experts.experts(x, routing, new(60, 256, 256), new(60, 256, 128), adapters=adapters)


def launch_everything(tokens):
    x, ids, floats = (
        new(tokens, 256),
        new(tokens, dtype=torch.int32),
        new(tokens, dtype=torch.float32),
    )
    cache, norms = new(2, 1, 2, PAGE, 64), HeadNorms(new(64), new(64), 1e-6)
    queries = rope.rope_and_store(
        linear.linear(x, new(768, 256)), ids, ids, new(8, 64), norms, *cache, Rotation()
    )
    attention.attention(queries, *cache, AttentionBatch(None, ids, ids), 0.1)
    weight, routes = new(60, 256, dtype=torch.float32), new(tokens, 6, dtype=torch.int16)
    routing = router.route(x, weight, routes, ids, Gating())
    mix = experts.experts(x, routing, new(60, 256, 256), new(60, 256, 128))
    combine.combine(mix)
    run_adapters(x, routing)
    norm.add_norm(x, mix, new(256), 1e-6, shared=x)
    linear.linear(x, new(512, 256), gated=True, tile=Tile(16, 64, 64, 4, 3, swap=True, tma=True))

    # The same kernels with all that a family can add.
    rotation = Rotation(interleaved=True, norm_after=True, temperature=(8, 0.1))
    rope.rope_and_store(new(tokens, 768), ids, ids, new(8, 32), norms, *cache, rotation)
    extras = AttentionExtras(window=128, sinks=new(8))
    attention.attention(queries, *cache, AttentionBatch(None, ids, ids), 0.1, extras)
    router.route(x, weight, routes, ids, Gating(True, True, 2.5, 5, 2), weight[0])
    extras = ExpertExtras(x, x, weight, weight, ClampedSwiglu(1.702, 7.0), scale_input=True)
    experts.grouped_gemm(x, routing, new(60, 256, 256, dtype=FP8.values_dtype), extras, gated=True)
    experts.grouped_gemm(x, routing, new(60, 256, 96, dtype=BF12.values_dtype), extras, gated=True)
    packed = MXFP4.pack(new(60, 256, 256)).values
    experts.grouped_gemm(x, routing, packed, ExpertExtras(), gated=True)
    halved = Tile(32, 64, 64, 4, 2, swap=True, halve=True)
    experts.grouped_gemm(x, routing, new(60, 256, 256), extras, gated=True, tile=halved)
    norm.add_norm(x, None, new(256), 1e-6, centered=True)
    run_delta(DeltaShape(2, 4, 16, 32, 4), 4096)
    run_latent(LatentShape(32, 24, 16, 48, True), 4)
    scan.fold_and_flag(new(64, dtype=torch.int64), 1047808, torch.bfloat16)
    draws = Draws(ids.long(), floats, floats, ids, ids)
    top_logprobs.top_logprobs(new(tokens, 8192, dtype=torch.float32), draws, True, 5)  # It samples.

    contexts, keys = new(tokens, 32, dtype=torch.int32), new(tokens, 16, dtype=torch.int64)
    batch = DraftBatch(*[ids] * len(DraftBatch._fields))._replace(
        chances=floats, tails=contexts, contexts=contexts, keys=keys,
        slots=contexts.view(-1, 2, 16),
    )  # fmt: skip
    drafts.catch_up(batch, contexts[:, 0])
    guesses = suffix_match.suffix_match(batch, History(contexts.view(-1, 256), ids, ids), 8)
    drafts.place(batch, guesses, StepRows(ids, ids, contexts, keys))
    drafts.verify(batch, guesses, contexts[:, 0])


def pretend(backend, arch):
    target = (
        GPUTarget(backend, int(arch), 32) if backend == "cuda" else GPUTarget(backend, arch, 64)
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )


if __name__ == "__main__":
    pretend(*sys.argv[1:])
    binaries = {}

    def note(*, src, metadata, **_):
        binaries[metadata["name"]] = metadata["shared"]

    triton.knobs.compilation.listener = note
    with launch.compile_only(), launch.overlapped():
        launch_everything(8)
    print(json.dumps(binaries))
