"""Which shapes the Triton kernels do not take. The torch ones take any."""

from sampler_kernels.attention_plan import MAX_GROUP, MAX_HEAD_DIM
from sampler_specs.spec import ModelSpec

_POWERS = 16, 32, 64, 128, 256, 512


def attention_obstacle(spec: ModelSpec) -> str | None:
    if spec.latent or (spec.heads // spec.kv_heads <= MAX_GROUP and spec.head_dim <= MAX_HEAD_DIM):
        return None
    return f"at most {MAX_GROUP} query heads per KV head, of size {MAX_HEAD_DIM} at most"


def mixer_obstacle(spec: ModelSpec) -> str | None:
    if (latent := spec.latent) and not (
        latent.shape.rank in _POWERS and latent.shape.rotary in _POWERS[:3]
    ):
        return "kv_lora_rank and qk_rope_head_dim only as powers of two, from 16 to 512 and to 64"
    if not spec.delta:
        return None
    shape = spec.delta.shape
    aligned = shape.channels % shape.value_dim == 0 and spec.head_dim % 4 == 0
    if aligned and {shape.key_dim, shape.value_dim} <= {*_POWERS[:4]}:
        return None
    return "DeltaNet heads only in sizes that are powers of two from 16 to 128"
