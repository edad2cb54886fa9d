"""Everything that the decoder needs to know about a model."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from sampler_kernels.operands import ClampedSwiglu, HeadNorms
from sampler_kernels.variants import DeltaShape, Gating, LatentShape, Rotation

DELTA_PARAMETERS = "conv1d.weight", "A_log", "dt_bias", "norm.weight"
"""What transformers calls the fields of `DeltaWeights`."""


class SpecError(ValueError):
    """A config asks for something that the decoder does not compute."""


class UnsupportedSettingError(SpecError):
    def __init__(self, name: str, value: object) -> None:
        super().__init__(name, value)
        self.name, self.value = name, value

    def __str__(self) -> str:
        return f"the model's config has {self.name} = {self.value!r}, which is not supported"


@dataclass(frozen=True, kw_only=True)
class Names:
    """What a family calls its tensors, within a layer. Tuples hold alternatives, of which the
    first is the name in a loaded transformers model."""

    q_norm: str = "self_attn.q_norm.weight"
    k_norm: str = "self_attn.k_norm.weight"
    dense: str = "mlp.{part}.weight"
    router: tuple[str, ...] = ("mlp.gate.weight",)
    router_bias: str | None = None
    """None if there is none; likewise below."""
    gate_up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)
    down: tuple[str, ...] = ("mlp.experts.down_proj",)
    expert_biases: tuple[str, str] | None = None
    sinks: str | None = None
    single: str = "mlp.experts.{expert}.{part}.weight"
    single_parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    shared: str = "mlp.shared_expert.{part}.weight"
    shared_gate: str | None = None
    """The sigmoid gate on the shared expert."""
    unused: tuple[str, ...] = ()
    """Prefixes, from the top of the model, of tensors that text does not pass through."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    qk_norm: Literal["head", "all", "gainless"] | None = None
    rotation: Rotation = Rotation()  # noqa: RUF009
    window: int = 0
    chunk: int = 0
    """Both as in `AttentionExtras`."""


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """Layers that have gated DeltaNet in place of attention."""

    layers: tuple[int, ...]
    shape: DeltaShape
    grouped: bool = False
    """transformers has two projections, qkvz and ba, each ordered by key head."""

    @property
    def projections(self) -> dict[str, int]:
        """Their outputs by module name, in the order in which the decoder joins them."""
        shape, heads = self.shape, self.shape.value_heads
        if self.grouped:
            return {"in_proj_qkvz": shape.channels + shape.values, "in_proj_ba": 2 * heads}
        sizes = {"qkv": shape.channels, "b": heads, "a": heads, "z": shape.values}
        return {f"in_proj_{name}": size for name, size in sizes.items()}

    def in_order(self, projected: Tensor) -> Tensor:
        """The joined projections' outputs, in the order of `DeltaShape`."""
        if not self.grouped:
            return projected
        key_heads, heads, key_dim, value_dim, _ = self.shape
        qkvz, ba = (
            part.unflatten(1, (key_heads, -1))
            for part in projected.tensor_split([-2 * heads], dim=1)
        )
        *qkv, z = qkvz.split_with_sizes([key_dim] * 2 + [heads // key_heads * value_dim] * 2, 2)
        return torch.cat([part.flatten(1) for part in (*qkv, *ba.chunk(2, 2), z)], 1)


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Multi-head latent attention, in every layer. `head_dim` is then the rotary size."""

    shape: LatentShape
    query_rank: int
    """0 if queries are projected in one step."""
    norm_eps: float = 1e-6
    """Of the two latents' norms, which in transformers ignore `rms_norm_eps`."""

    def projections(self, heads: int) -> dict[str, int]:
        """Outputs of the layers that read the input, by module name, in the order of joining."""
        queries = heads * (self.shape.plain + self.shape.rotary)
        first = {"q_a_proj": self.query_rank} if self.query_rank else {"q_proj": queries}
        return first | {"kv_a_proj_with_mqa": self.shape.entry}

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        """The queries or their latents, the latents of keys and values, and the rotary keys."""
        return projected.tensor_split([-self.shape.entry, -self.shape.rotary], 1)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    dense_size: int
    """Inner size of the layers that have no experts."""
    norm_eps: float
    max_positions: int
    tied: bool
    eos_token_ids: frozenset[int]
    attention_scale: float
    qkv_bias: bool
    out_bias: bool
    attentions: tuple[AttentionSpec, ...] = (AttentionSpec(),)
    """One for each layer, or one for all."""
    gated_attention: bool = False
    """q_proj gives each head a sigmoid gate for its output, after its query."""
    centered_norms: bool = False
    """As in `HeadNorms`, for every norm but DeltaNet's own."""
    delta: DeltaSpec | None = None
    latent: LatentSpec | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    moe_layers: tuple[int, ...] = ()
    num_experts: int = 0
    top_k: int = 0
    expert_size: int = 0
    gating: Gating = Gating()  # noqa: RUF009
    activation: ClampedSwiglu | None = None
    """The experts', if it is not SwiGLU."""
    gates_scale_input: bool = False
    transposed_experts: bool = False
    """transformers holds stacks as [experts, inputs, outputs], and has no per-expert layout."""
    interleaved_experts: bool = False
    """transformers alternates gate and up outputs."""
    swapped_expert_lora: bool = False
    """PEFT is not told that the stacks are transposed, so its lora_A is on the outputs' side."""
    shared_size: int = 0
    """Inner size of an expert that every token uses."""
    draft_layers: int = 0
    """Layers that a checkpoint has after the last, for speculative decoding. They are not read."""
    names: Names = field(default_factory=Names)

    def attention(self, layer: int) -> AttentionSpec:
        return self.attentions[layer % len(self.attentions)]

    def head_norms(
        self, kind: AttentionSpec, query: Tensor | None, key: Tensor | None
    ) -> HeadNorms | None:
        return HeadNorms(query, key, self.norm_eps, self.centered_norms) if kind.qk_norm else None

    @property
    def delta_layers(self) -> tuple[int, ...]:
        return self.delta.layers if self.delta else ()

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """Outputs of q_proj, k_proj and v_proj."""
        kv = self.kv_heads * self.head_dim
        return self.heads * self.head_dim * (1 + self.gated_attention), kv, kv

    @property
    def attention_shapes(self) -> list[tuple[int, int]]:
        """(outputs, inputs) of an attention layer's dense GEMMs, from the first to the last."""
        hidden, heads = self.hidden_size, self.heads
        if not (latent := self.latent):
            return [(sum(self.qkv_sizes), hidden), (hidden, heads * self.head_dim)]
        queries = heads * (latent.shape.plain + latent.shape.rotary), latent.query_rank
        first = sum(latent.projections(heads).values()), hidden
        return [
            first,
            *([queries] if latent.query_rank else []),
            (hidden, heads * latent.shape.value),
        ]

    @property
    def cache_entry(self) -> tuple[int, int]:
        """For one token and KV head: how many vectors a layer caches, and their size."""
        return (1, self.latent.shape.entry) if self.latent else (2, self.head_dim)

    def split_gate(self, qkv: Tensor) -> tuple[Tensor, Tensor | None]:
        """Takes the output's gate, [T, heads, D], out of the joined projections."""
        if not self.gated_attention:
            return qkv, None
        q, kv = qkv.tensor_split([self.qkv_sizes[0]], dim=1)
        q, gate = q.unflatten(1, (self.heads, 2, -1)).unbind(2)
        joined = torch.cat([q, kv.unflatten(1, (-1, self.head_dim))], 1)
        return joined.flatten(1), gate.sigmoid()

    @property
    def moe_signature(self) -> str:
        """Names the model in traces, profiles and plans, which outlive any one set of weights."""
        return (
            f"{len(self.moe_layers)} layers, top {self.top_k} of {self.num_experts} experts "
            f"of {self.hidden_size} x {self.expert_size}"
        )

    @property
    def expert_shapes(self) -> list[tuple[int, int]]:
        """(outputs, inputs) of an expert's two weights, gate_up and down."""
        return [(2 * self.expert_size, self.hidden_size), (self.hidden_size, self.expert_size)]

    @property
    def expert_extras(self) -> bool:
        return bool(self.names.expert_biases or self.activation or self.gates_scale_input)

    @property
    def attention_extras(self) -> bool:
        return bool(self.names.sinks) or any(kind.window or kind.chunk for kind in self.attentions)
