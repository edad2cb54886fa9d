"""ESTIMATES a decode step of Qwen3-235B-A22B on several H100s. It needs no GPU, and times nothing.

    python -m benchmarks.estimate [--context N] [--link-gb-per-s X] [--collective-us X]

Kernel times are those measured for the Qwen3-30B-A3B shape on one H100, in
docs/measurements/kernels.md, scaled by the bytes that each kernel reads. The two shapes have the
same number of experts, top-k and KV heads. The link's speed and latency are assumptions.
"""

import argparse
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sampler.model.checkpoint import Checkpoint
from sampler_kernels.formats import format_named
from sampler_specs.spec import ModelSpec

MEASURED = Checkpoint(str(Path(__file__).parent / "models" / "qwen3-30b-a3b")).spec
LARGE = Checkpoint(str(Path(__file__).parent / "data" / "qwen3-235b-a22b")).spec

# Microseconds by rows; for one layer, except the head.
_EXPERTS = {
    "auto": {1: 30, 8: 158, 32: 348, 128: 405, 256: 415, 512: 430, 1024: 468, 2048: 517, 4096: 682},
    "bf12": {1: 26, 32: 272, 128: 315, 256: 326, 512: 348, 1024: 386, 2048: 482, 4096: 786},
}
_PROJECTIONS = {8: 18, 256: 26, 8704: 498}
_ROUTING_NORMS_AND_SUM = {8: 11, 256: 16, 8704: 267}
_ROPE = {8: 1, 256: 2, 8704: 65}
_HEAD = {8: 211, 256: 371}
_ATTENTION_BY_KV_TOKENS = {2560: 8.8, 65536: 60.9}
_MEASURED_KV_TOKENS = 170_400
"""What one card held beside the measured shape's weights."""
_GRAPH_ROWS, _STEP_TOKENS, _MAX_RUNNING = 1536, 8704, 512


@dataclass(frozen=True, kw_only=True)
class Setting:
    ranks: int = 8
    data_parallel: bool = True
    expert_dtype: str = "auto"
    step_tokens: int = 512
    """`--max-step-tokens`, with data-parallel attention."""
    context: int = 4096
    link_gb_per_s: float = 200
    collective_us: float = 25


class Step(NamedTuple):
    sequences: int
    experts_ms: float
    rest_ms: float
    link_ms: float

    @property
    def milliseconds(self) -> float:
        return self.experts_ms + self.rest_ms + self.link_ms


def _kv_token_bytes(spec: ModelSpec) -> int:
    return 2 * spec.layers * spec.kv_heads * prod(spec.cache_entry)


def _projections(spec: ModelSpec) -> int:
    return sum(map(prod, spec.attention_shapes))


def _expert(spec: ModelSpec) -> int:
    return 3 * spec.hidden_size * spec.expert_size


def weight_bytes(spec: ModelSpec, ranks: int = 1, expert_dtype: str = "auto") -> float:
    """On each rank."""
    experts = spec.num_experts / ranks * _expert(spec) * format_named(expert_dtype).bytes_per_weight
    layer = experts + 2 * _projections(spec) + 4 * spec.num_experts * spec.hidden_size
    return spec.layers * layer + 4 * spec.vocab_size * spec.hidden_size


def kv_tokens(spec: ModelSpec, setting: Setting) -> int:
    """On each rank, beside the scratch memory for the rows of the largest step and graph."""
    card = weight_bytes(MEASURED) + _MEASURED_KV_TOKENS * _kv_token_bytes(MEASURED)
    rows = _STEP_TOKENS
    if setting.data_parallel:
        rows = setting.ranks * (setting.step_tokens + min(setting.step_tokens, _GRAPH_ROWS))
    row_bytes = 20 * spec.hidden_size + 2 * spec.top_k * (spec.hidden_size + spec.expert_size)
    free = card - weight_bytes(spec, setting.ranks, setting.expert_dtype) - rows * row_bytes
    return max(int(free / _kv_token_bytes(spec)), 0)


def _at(times: dict[int, float] | dict[int, int], size: float) -> float:
    """Beyond the last measurement, time grows in proportion."""
    sizes = list(times)
    return float(np.interp(size, sizes, list(times.values()))) * max(size / sizes[-1], 1)


def _experts_us(spec: ModelSpec, setting: Setting, rows: int) -> float:
    """Of the busiest rank. With few rows, time goes by the experts that uniform routing touches."""

    def touched(rows: float) -> float:
        return float(1 - (1 - spec.top_k / spec.num_experts) ** rows)

    times = _EXPERTS[setting.expert_dtype]
    if rows <= 128:
        whole = float(np.interp(touched(rows), [*map(touched, times)], [*times.values()]))
    else:
        whole = _at(times, rows)
    shape = 10_000, setting.ranks
    busy = np.random.default_rng(0).binomial(
        spec.num_experts // setting.ranks, touched(rows), shape
    )
    share = busy.max(axis=1).sum() / busy.sum()
    return float(whole * share * _expert(spec) / _expert(MEASURED))


def step(spec: ModelSpec, setting: Setting, sequences: int) -> Step:
    ranks, wider = setting.ranks, spec.hidden_size / MEASURED.hidden_size
    own = sequences / ranks if setting.data_parallel else sequences
    layer = (
        _at(_PROJECTIONS, own) * _projections(spec) / _projections(MEASURED)
        + _at(_ATTENTION_BY_KV_TOKENS, own * setting.context)
        + wider * (_at(_ROPE, own) + _at(_ROUTING_NORMS_AND_SUM, sequences))
    )
    # Rows go out in 16 bits and sums return in 64; an all-reduce sends the sums twice.
    collectives, value_bytes = (2, 2 + 8) if setting.data_parallel else (1, 2 * 8)
    sent = value_bytes * spec.hidden_size * sequences * (ranks - 1) / ranks
    link = (ranks > 1) * collectives * setting.collective_us + sent / setting.link_gb_per_s / 1e3
    return Step(
        sequences,
        spec.layers * _experts_us(spec, setting, sequences) / 1e3,
        (spec.layers * layer + wider * _at(_HEAD, own)) / 1e3,
        spec.layers * link / 1e3,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--ranks", type=int, choices=[8, 16, 32], default=Setting.ranks)
    parser.add_argument("--context", type=int, default=Setting.context, help="of each sequence")
    parser.add_argument("--step-tokens", type=int, default=Setting.step_tokens)
    parser.add_argument("--link-gb-per-s", type=float, default=Setting.link_gb_per_s)
    parser.add_argument("--collective-us", type=float, default=Setting.collective_us)
    given = vars(parser.parse_args())
    if not all(0 < value < np.inf for value in given.values()):
        parser.error("every number must be above 0")
    print("ESTIMATE, with a full KV pool, no drafts and no prefill. Times are ms per step.")
    print("experts   attention   KV tokens  sequences  experts   rest   link   step  tokens/s")
    for expert_dtype in _EXPERTS:
        for mode in "replicated", "data":
            setting = Setting(**given, expert_dtype=expert_dtype, data_parallel=mode == "data")
            owners, pool = setting.ranks if setting.data_parallel else 1, kv_tokens(LARGE, setting)
            start = f"{expert_dtype.replace('auto', 'bfloat16'):9} {mode:10} {owners * pool:10,}"
            if not (each := min(pool // setting.context, _MAX_RUNNING)):
                print(start, " no sequence fits")
                continue
            one = step(LARGE, setting, owners * each)
            print(
                f"{start} {one.sequences:10} {one.experts_ms:8.1f} {one.rest_ms:6.1f} "
                f"{one.link_ms:6.1f} {one.milliseconds:6.1f} "
                f"{1000 * one.sequences / one.milliseconds:9,.0f}"
            )


if __name__ == "__main__":
    main()
