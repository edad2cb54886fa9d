"""Everything that the decoder needs to know about a model."""

from dataclasses import dataclass, field
from typing import Literal

from sampler_kernels.operands import ClampedSwiglu
from sampler_kernels.variants import Gating, Rotation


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


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    qk_norm: Literal["head", "all", "gainless"] | None = None
    rotation: Rotation = Rotation()  # noqa: RUF009
    window: int = 0
    chunk: int = 0
    """Both as in `AttentionExtras`."""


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
    shared_size: int = 0
    """Inner size of an expert that every token uses."""
    draft_layers: int = 0
    """Layers that a checkpoint has after the last, for speculative decoding. They are not read."""
    names: Names = field(default_factory=Names)

    def attention(self, layer: int) -> AttentionSpec:
        return self.attentions[layer % len(self.attentions)]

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
