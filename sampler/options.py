"""What the operator chooses when the engine starts."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    model: str
    """A hub name or a folder."""
    device: str = "auto"
    dtype: str = "auto"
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
    """Tokens in one step, which sets the prefill chunk; by default 8192 on a GPU, 1024 on a CPU."""
    prefix_cache: bool = True
    cuda_graphs: bool = True
