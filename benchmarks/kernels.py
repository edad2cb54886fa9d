"""One MoE layer and one attention layer of the Qwen3-30B-A3B shape, in microseconds.

    python -m benchmarks.kernels [--vllm] [--deepgemm] [--save FILE] [--compare FILE]

Times are of CUDA graphs on random operands, too large or too many to stay in L2. The floor is
the bytes or the arithmetic at an H100's measured rates, for bfloat16 experts. The MoE layer is also
timed in each other expert format. `--compare` fails if any of our bfloat16 times is more than 5%
over the saved one.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.roofline import FLOP_PER_S, READ_BYTES_PER_S
from sampler_kernels import attention
from sampler_kernels.backends import select_kernels
from sampler_kernels.combine import combine
from sampler_kernels.experts import grouped_gemm
from sampler_kernels.formats import EXPERT_FORMATS, format_named, format_stored_as
from sampler_kernels.formats.base import Packed
from sampler_kernels.launch import compile_only, overlapped
from sampler_kernels.operands import PAGE, AttentionBatch, ExpertExtras, Mix, Routing, Spans
from sampler_kernels.router import route
from sampler_kernels.tiles import Gemm, choose_tile, row_bucket
from sampler_kernels.tuning import graph_microseconds
from sampler_kernels.variants import Gating

HIDDEN, INNER, EXPERTS, TOP_K, HEADS, KV_HEADS, DIM = 2048, 768, 128, 8, 32, 4, 128
TOKENS = (1, 2, 8, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
# name: (prompts, samples, prompt length, length, rows of each sample)
ATTENTION = {
    "decode grpo": (32, 8, 512, 704, 1),
    "decode long-prompt": (16, 16, 2048, 2176, 1),
    "decode tail": (1, 8, 512, 768, 1),
    "prefill 2,176": (1, 1, 2176, 2176, 2176),
}
Launches = list[Callable[[], object]]
Case = tuple[str, float, dict[str, Launches]]
"""A name, its floor in seconds, and each contender's launches."""


def normal(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, std)


def ints(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


def our_router(x: Tensor, router: Tensor) -> Callable[[], Routing]:
    # The router records its choice here, and is then bound by it: the same work either way.
    routes = torch.full((len(x), TOP_K), -1, dtype=torch.int16, device="cuda")
    return partial(route, x, router.float(), routes, ints([0] * len(x)), Gating())


def our_moe(
    x: Tensor, router: Tensor, weights: list[Packed], swap: bool | None = None
) -> Callable[[], Tensor]:
    """Router, sort, both GEMMs and the combine; `swap` overrides the tuned tiles' Swap-AB."""
    gate_up, down = weights
    extras = ExpertExtras(gate_up_scales=gate_up.scales, down_scales=down.scales)
    expert_format = format_stored_as(down.values.dtype)
    gemms = [
        Gemm(INNER, HIDDEN, True, EXPERTS, TOP_K, expert_format),
        Gemm(HIDDEN, INNER, False, EXPERTS, TOP_K, expert_format),
    ]
    tiles = [choose_tile(gemm, row_bucket(len(x)), x.dtype) for gemm in gemms]
    if swap is not None:
        tiles = [replace(tile, swap=swap) for tile in tiles]
    choose = our_router(x, router)

    def layer() -> Tensor:
        routing = choose()
        inner = grouped_gemm(x, routing, gate_up.values, extras, gated=True, tile=tiles[0])
        terms = grouped_gemm(inner, routing, down.values, extras, gated=False, tile=tiles[1])
        return combine(Mix(terms, routing.gates))

    return layer


def deepgemm_moe(x: Tensor, router: Tensor, weights: list[Tensor]) -> Callable[[], Tensor]:
    """With the experts of `--moe-backend deepgemm`, between our router and combine."""
    library, choose = select_kernels(x.device, x.dtype, "deepgemm").moe, our_router(x, router)
    return lambda: combine(library.experts(x, choose(), *weights))


def vllm_moe(x: Tensor, router: Tensor, weights: list[Tensor]) -> object:
    from vllm.model_executor.layers.fused_moe import fused_experts, fused_topk

    gates, ids, _ = fused_topk(x, x @ router.T, TOP_K, True)
    return fused_experts(x, *weights, gates, ids)


def moe_cases(vllm: bool, deepgemm: bool) -> Iterator[Case]:
    router = normal(EXPERTS, HIDDEN, std=0.02)
    weights = [
        normal(EXPERTS, 2 * INNER, HIDDEN, std=0.02),
        normal(EXPERTS, HIDDEN, INNER, std=0.02),
    ]
    packed = {name: list(map(format_named(name).pack, weights)) for name in EXPERT_FORMATS}
    plain = packed.pop("auto")
    for tokens in TOKENS:
        inputs = [normal(tokens, HIDDEN) for _ in range(16 if tokens <= 32 else 4)]
        used = np.mean([len((x @ router.T).topk(TOP_K).indices.unique()) for x in inputs])
        size = 3 * HIDDEN * INNER
        floor = max(2 * used * size / READ_BYTES_PER_S, 2 * tokens * TOP_K * size / FLOP_PER_S)
        contenders: dict[str, Launches] = {
            name: [our_moe(x, router, plain, swap) for x in inputs]
            for name, swap in (("ours", None), ("swap on", True), ("swap off", False))
        }
        for name, stored in packed.items():
            contenders[name] = [our_moe(x, router, stored) for x in inputs]
        if deepgemm:
            contenders["DeepGEMM"] = [deepgemm_moe(x, router, weights) for x in inputs]
        if vllm:
            contenders["vLLM"] = [partial(vllm_moe, x, router, weights) for x in inputs]
        yield f"MoE {tokens:,}", float(floor), contenders


def flash_attention_3(q: Tensor, cache: Tensor, **layout: Any) -> object:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(q, *cache, **layout, causal=True, fa_version=3)


def page_tables(prompts: int, samples: int, prompt: int, length: int, page: int) -> Tensor:
    """Each sample's pages, with the prompt's shared."""
    tables = torch.arange(prompts * samples * (length // page)).view(prompts, samples, -1)
    tables[:, :, : prompt // page] = tables[:, :1, : prompt // page].clone()
    renumbered: Tensor = tables.flatten(0, 1).unique(return_inverse=True)[1]
    return renumbered.int()


def attention_cases(vllm: bool) -> Iterator[Case]:
    for name, (prompts, samples, prompt, length, rows) in ATTENTION.items():
        count, tables = prompts * samples, page_tables(prompts, samples, prompt, length, PAGE)
        each, pages = np.ones(count, np.int32), int(tables.max()) + 1
        offsets = np.arange(count, dtype=np.int32) * tables.shape[1]
        spans = Spans(
            each * (length - rows), each * rows, offsets, tables.flatten().numpy(), each * prompt
        )
        q = normal(count * rows, HEADS, DIM)
        work = ints(attention.plan(spans, HEADS, KV_HEADS, q.dtype))
        batch = AttentionBatch(spans, ints(list(range(length - rows, length)) * count), work)
        caches = [normal(2, pages, KV_HEADS, PAGE, DIM) for _ in range(32 if count <= 8 else 4)]
        flops = 4 * count * rows * (length - rows / 2) * HEADS * DIM
        floor = max(caches[0].nbytes / READ_BYTES_PER_S, flops / FLOP_PER_S)
        contenders: dict[str, Launches] = {
            "ours": [partial(attention.attention, q, k, v, batch, DIM**-0.5) for k, v in caches]
        }
        if vllm:  # With its own page size and cache layout.
            layout = {
                "max_seqlen_q": rows,
                "cu_seqlens_q": ints(range(0, len(q) + 1, rows)),
                "max_seqlen_k": length,
                "seqused_k": ints([length] * count),
                "block_table": page_tables(prompts, samples, prompt, length, 16).cuda(),
            }
            contenders["vLLM"] = [
                partial(flash_attention_3, q, cache.view(2, -1, 16, KV_HEADS, DIM), **layout)
                for cache in caches
            ]
        yield name, floor, contenders


def measure(cases: list[Case]) -> Iterator[tuple[str, dict[str, float]]]:
    with overlapped():
        with compile_only():
            for _, _, contenders in cases:
                for name in contenders.keys() - {"vLLM", "DeepGEMM"}:
                    contenders[name][0]()
        for case, floor, contenders in cases:
            times = {"floor": 1e6 * floor}
            for name, launches in contenders.items():
                launches[0]()
                times[name] = graph_microseconds(launches)
            yield case, {name: round(time, 1) for name, time in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", action="store_true", help="also vLLM's MoE and FlashAttention 3")
    parser.add_argument("--deepgemm", action="store_true", help="also that back end's experts")
    parser.add_argument("--save", type=Path)
    parser.add_argument("--compare", type=Path)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    gpu = torch.cuda.get_device_name()
    saved = json.loads(args.compare.read_text()) if args.compare else None
    if saved and saved["gpu"] != gpu:
        sys.exit(f"{args.compare} was measured on {saved['gpu']}, and this is {gpu}")

    torch.manual_seed(0)
    results = {}
    cases = [*moe_cases(args.vllm, args.deepgemm), *attention_cases(args.vllm)]
    for case, times in measure(cases):
        results[case] = times
        print(json.dumps({"case": case, **times}), flush=True)
    if args.save:
        args.save.write_text(
            json.dumps({"version": 1, "gpu": gpu, "cases": results}, indent=1) + "\n"
        )
    if saved and (slower := regressions(saved["cases"], results)):
        sys.exit("Slower than the saved result: " + "; ".join(slower))


def regressions(saved: dict[str, dict[str, float]], now: dict[str, dict[str, float]]) -> list[str]:
    return [
        f"{case}, {now[case]['ours']} us against {times['ours']}"
        for case, times in saved.items()
        if now[case]["ours"] > 1.05 * times["ours"]
    ]


if __name__ == "__main__":
    main()
