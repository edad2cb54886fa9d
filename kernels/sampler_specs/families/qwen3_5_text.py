from dataclasses import replace
from typing import Any

from sampler_kernels.variants import DeltaShape
from sampler_specs.family import BatchLayout, Family
from sampler_specs.reading import require, require_rotary_pairs
from sampler_specs.spec import AttentionSpec, DeltaSpec, ModelSpec, Names, SpecError

NAMES = Names(shared_gate="mlp.shared_expert_gate.weight", unused=("mtp.", "model.visual."))
READS = "partial_rotary_factor", "layer_types"


def with_delta_layers(spec: ModelSpec, config: Any, grouped: bool = False) -> ModelSpec:
    require_rotary_pairs(spec, config)
    kinds = config.layer_types[: spec.layers]
    for kind in kinds:
        require("layer_types", kind, ["full_attention", "linear_attention"])
    shape = DeltaShape(
        config.linear_num_key_heads, config.linear_num_value_heads, config.linear_key_head_dim,
        config.linear_value_head_dim, config.linear_conv_kernel_dim,
    )  # fmt: skip
    if min(shape) < 1 or shape.value_heads % shape.key_heads:
        raise SpecError(f"DeltaNet layers with {shape} are not supported")
    layers = tuple(layer for layer, kind in enumerate(kinds) if kind == "linear_attention")
    return replace(
        spec,
        attentions=(AttentionSpec(qk_norm="head"),),
        gated_attention=True,
        centered_norms=True,
        delta=DeltaSpec(layers=layers, shape=shape, grouped=grouped) if layers else None,
    )


def packing_fault(config: Any, batch: BatchLayout) -> str | None:
    if batch.packed and "linear_attention" in config.layer_types:
        return "transformers' DeltaNet carries its state from one packed sequence into the next"
    return None


FAMILY = Family(
    refine=with_delta_layers,
    reads=READS,
    names=NAMES,
    text_prefixes={"qwen3_5": ""},
    layout_faults={"Qwen3_5TextModel": packing_fault},
)
