"""A snapshot of the engine, for `status` calls, logs and metrics."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineStatus:
    model: str
    device: str
    dtype: str
    expert_dtype: str
    moe_backend: str
    attention_backend: str
    bit_exact: bool
    max_model_len: int
    weight_version: int
    running: int
    waiting: int
    kv_tokens: int
    kv_tokens_used: int
    # Totals since start-up.
    steps: int
    generated_tokens: int
    computed_tokens: int
    cached_tokens: int
    recomputed_tokens: int
    preemptions: int
