"""Every name that transformers gives a weight, on disk or in memory, per expert or stacked."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

from torch import Tensor

from sampler.model.forms import Form
from sampler.model.weights import Attention, DeltaNet, LatentAttention, Mlp, Weights
from sampler_specs.spec import DELTA_PARAMETERS, DeltaSpec, ModelSpec

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PARTS = ("gate_proj", "up_proj", "down_proj")


class Run(NamedTuple):
    """The range of a flattened weight that one of transformers' tensors fills.

    Offsets count all of a layer's experts, even on a rank that holds only some.
    """

    name: str
    shape: tuple[int, ...]
    start: int
    total: int
    """The weight's size."""
    stored: tuple[Tensor, ...]
    """The weight, and its scales if it has any."""
    form: Form
    moe_layer: int | None = None
    """Set for a stack of experts."""

    @property
    def end(self) -> int:
        return self.start + prod(self.shape)


def name_weights(spec: ModelSpec, weights: Weights) -> Iterator[Run]:
    """Every accepted name. That of a stack of experts comes before the per-expert names."""
    yield from _whole(weights.embedding, EMBEDDING)
    for index, layer in enumerate(weights.layers):
        runs = [*_whole(layer.mixer_norm, "input_layernorm.weight")]
        if isinstance(layer.mixer, Attention):
            runs += _attention(spec, layer.mixer)
        elif isinstance(layer.mixer, LatentAttention):
            runs += _latent_attention(spec, layer.mixer)
        elif spec.delta:
            runs += _delta_net(spec.delta, layer.mixer)
        runs += _feed_forward(spec, weights, index)
        yield from (run._replace(name=f"model.layers.{index}.{run.name}") for run in runs)
    yield from _whole(weights.norm, "model.norm.weight")
    yield from _whole(weights.head, HEAD)


def _whole(weight: Tensor | None, *names: str | None) -> Iterator[Run]:
    if weight is not None:
        for name in filter(None, names):
            yield Run(name, tuple(weight.shape), 0, weight.numel(), (weight,), Form(weight.dtype))


def _split(whole: Run, parts: Iterable[tuple[str, tuple[int, ...]]]) -> Iterator[Run]:
    """The parts, laid end to end, make up the whole."""
    start = 0
    for name, shape in parts:
        yield whole._replace(name=name, shape=shape, start=start)
        start += prod(shape)


def _joined(weight: Tensor, module: str, outputs: dict[str, int]) -> Iterator[Run]:
    (whole,) = _whole(weight, module)
    parts = [(f"{module}.{name}.weight", (size, whole.shape[1])) for name, size in outputs.items()]
    return _split(whole, parts)


def _latent_attention(spec: ModelSpec, layer: LatentAttention) -> Iterator[Run]:
    assert spec.latent
    yield from _joined(layer.projection, "self_attn", spec.latent.projections(spec.heads))
    weights = layer.q_norm, layer.q_up, layer.kv_norm, layer.kv_up, layer.out
    names = "q_a_layernorm", "q_b_proj", "kv_a_layernorm", "kv_b_proj", "o_proj"
    for weight, name in zip(weights, names, strict=True):
        yield from _whole(weight, f"self_attn.{name}.weight")


def _delta_net(spec: DeltaSpec, layer: DeltaNet) -> Iterator[Run]:
    yield from _joined(layer.projection, "linear_attn", spec.projections)
    names = *DELTA_PARAMETERS, "out_proj.weight"
    for weight, name in zip((*layer.inner, layer.out), names, strict=True):
        yield from _whole(weight, f"linear_attn.{name}")


def _attention(spec: ModelSpec, layer: Attention) -> Iterator[Run]:
    for whole in (*_whole(layer.qkv, "weight"), *_whole(layer.qkv_bias, "bias")):
        yield from _split(whole, [
            (f"self_attn.{part}_proj.{whole.name}", (size, *whole.shape[1:]))
            for part, size in zip("qkv", spec.qkv_sizes, strict=True)
        ])  # fmt: skip
    yield from _whole(layer.q_norm, spec.names.q_norm)
    yield from _whole(layer.k_norm, spec.names.k_norm)
    yield from _whole(layer.sinks, spec.names.sinks)
    yield from _whole(layer.out, "self_attn.o_proj.weight")
    yield from _whole(layer.out_bias, "self_attn.o_proj.bias")


def _feed_forward(spec: ModelSpec, weights: Weights, index: int) -> Iterator[Run]:
    names, layer = spec.names, weights.layers[index]
    yield from _whole(layer.mlp_norm, "post_attention_layernorm.weight")
    if layer.router is None:
        yield from _mlp(layer.mlp, names.dense)
        return
    yield from _whole(layer.router, *names.router)
    yield from _whole(layer.router_bias, names.router_bias)
    yield from _experts(spec, weights, layer.mlp, spec.moe_layers.index(index))
    if layer.shared:
        yield from _mlp(layer.shared, names.shared)
        yield from _whole(layer.shared_gate, names.shared_gate)


def _mlp(mlp: Mlp, pattern: str) -> Iterator[Run]:
    (whole,), shape = _whole(mlp.gate_up, pattern), tuple(mlp.down.T.shape)
    yield from _split(whole, [(pattern.format(part=part), shape) for part in PARTS[:2]])
    yield from _whole(mlp.down, pattern.format(part=PARTS[2]))


def _experts(spec: ModelSpec, weights: Weights, mlp: Mlp, moe_layer: int) -> Iterator[Run]:
    names, count, expert_format = spec.names, spec.num_experts, weights.expert_format
    dtype, transposed = weights.norm.dtype, spec.transposed_experts
    stacks = zip(
        mlp.packed(),
        spec.expert_shapes,
        (mlp.gate_up_bias, mlp.down_bias),
        (spec.interleaved_experts, False),
        strict=True,
    )
    for which, (packed, (outputs, inputs), bias, interleaved) in enumerate(stacks):
        form = Form(dtype, 1, inputs if expert_format.quantized else 1, format=expert_format)
        shape = (count, outputs, inputs)
        if transposed:
            form = Form(dtype, outputs, inputs, True, interleaved, expert_format)
            shape = (count, inputs, outputs)
        whole = Run("", shape, 0, prod(shape), packed.tensors(), form, moe_layer)
        yield from (whole._replace(name=name) for name in (names.gate_up, names.down)[which])
        if not transposed:
            parts = (names.single_parts[:2], names.single_parts[2:])[which]
            yield from _split(whole, [
                (names.single.format(expert=expert, part=part), (outputs // len(parts), inputs))
                for expert in range(count) for part in parts
            ])  # fmt: skip
        if bias is not None and names.expert_biases:
            form, name = Form(dtype, outputs, interleaved=interleaved), names.expert_biases[which]
            yield Run(name, (count, outputs), 0, count * outputs, (bias,), form, moe_layer)
