from dataclasses import replace
from typing import Any

from sampler_kernels.variants import Gating
from sampler_specs.family import Family
from sampler_specs.spec import AttentionSpec, ModelSpec

SETTING_NAMES = {"moe_layers": "moe_layers (from mlp_only_layers and decoder_sparse_step)"}


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(with_qwen_experts(spec, config), attentions=(AttentionSpec(qk_norm="head"),))


def with_qwen_experts(spec: ModelSpec, config: Any) -> ModelSpec:
    sparse = range(config.decoder_sparse_step - 1, spec.layers, config.decoder_sparse_step)
    dense = set(config.mlp_only_layers or ())
    return replace(
        spec,
        moe_layers=tuple(layer for layer in sparse if config.num_experts and layer not in dense),
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
    )


def qwen_gating(settings: Any) -> Gating:
    return Gating(renormalize=settings.norm_topk_prob)


FAMILY = Family(
    refine=refine,
    windows="every_layer",
    setting_names=SETTING_NAMES,
    router_class="Qwen3MoeTopKRouter",
    gating=qwen_gating,
)
