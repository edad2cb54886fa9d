"""What the operator chooses when the engine starts."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    model: str
    """A hub name or a folder."""
    device: str = "auto"
    first_gpu: int = 0
    """Where the ranks' GPUs begin, unless `device` names them."""
    dtype: str = "auto"
    expert_dtype: str = "auto"
    """A key of `EXPERT_FORMATS`; "auto" is the same as `dtype`."""
    max_model_len: int | None = None
    """Prompt plus completion; by default the checkpoint's limit."""
    kv_tokens: int | None = None
    """Size of the KV pool; by default what `memory_fraction` leaves."""
    memory_fraction: float = 0.94
    """Share of the GPU that may be in use, by all processes, once the pool is allocated."""
    random_weights: bool = False
    moe_backend: str = "auto"
    attention_backend: str = "auto"
    max_running: int = 512
    """Sequences in one step."""
    max_step_tokens: int | None = None
    """Tokens in one step, which sets the prefill chunk; by default 8704 on a GPU, 1024 on a CPU."""
    draft_tokens: int | None = None
    """The most drafts for a sequence in a step; by default as many as pay."""
    prefix_cache: bool = True
    cuda_graphs: bool = True
    max_adapters: int = 0
    """Room for so many LoRA adapters beside the base."""
    max_adapter_rank: int = 32
    adapter_experts: bool = False
    """Whether that room also covers adapters on stacked experts."""
    expert_parallel: int = 1
    """Ranks that share the experts."""
    attention_parallel: str = "replicated"
    """Or "data": each rank owns some groups. The sizes of the pool and of a step are per rank."""
    placement: Path | str | None = None
    """A plan; by default each rank holds an equal run of experts."""
    max_experts: int | None = None
    """Room on each rank, per layer; by default only what the placement needs."""
    rebalance_seconds: float = 0.0
    """Between checks for a better placement; 0 for none."""
    rank_timeout: float = 30.0
    """Seconds of silence after which a rank counts as hung."""
