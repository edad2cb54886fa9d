"""What each kind of transformers module computes in exact mode, over its own parameters.

Decoder layers keep their forward: their sums and multipliers round as the sampler's kernels do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sampler_kernels.delta_plan import DeltaWeights
from sampler_kernels.rope_table import rope_table
from sampler_specs.family import Family, Role
from sampler_specs.spec import DELTA_PARAMETERS, LatentSpec
from trainer_bridge.batching import Batch
from trainer_bridge.exact import delta, dense, experts, head, latent
from trainer_bridge.exact.attention import attend
from trainer_bridge.exact.layout import Layout, sequence_lengths
from trainer_bridge.exact.lora import Terms, expert_terms, linear_terms
from trainer_bridge.exact.router import DenseRouter, Router
from trainer_bridge.exact.support import Setup, refusal
from trainer_bridge.exact.weights import gemm_weight, merged, whole


class ModelForward:
    """Wraps the base model's forward, to build one `Layout` that all attention layers share."""

    def __init__(self, setup: Setup, module: Any) -> None:
        self.setup, self.module, self.forward = setup, module, module.forward
        self.cos_sin = torch.empty(0)

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        **options: Any,
    ) -> Any:
        for name in ("past_key_values", "cache", "use_cache", "output_attentions"):
            if (value := options.pop(name, None)) is not None and value is not False:
                raise refusal(f"{name}: it runs whole sequences; undo it to call generate")
        if position_ids is not None and position_ids.dim() > 2:
            raise refusal("images, or position_ids with several axes")
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass either input_ids or inputs_embeds")
        embeds = self.module.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        device, setup = embeds.device, self.setup
        if embeds.is_cuda and device.index != torch.cuda.current_device():
            raise refusal(f"{device} unless it is the current device: call torch.cuda.set_device")

        lengths = sequence_lengths(embeds.shape[:2], attention_mask, position_ids)
        if lengths.max() > len(self.cos_sin):
            table = rope_table(self.module.config, setup.spec.head_dim, 2 * int(lengths.max()))
            self.cos_sin = table.to(setup.dtype).to(device)
        with torch.autocast(device.type, enabled=False):
            return self.forward(
                inputs_embeds=embeds.to(setup.dtype),
                # transformers passes a 4-D mask on as it is, and so builds none of its own.
                attention_mask=embeds.new_empty((0, 0, 0, 0), dtype=torch.bool),
                use_cache=False,
                layout=Layout(setup, lengths, self.cos_sin),
                **options,
            )


def attention(
    setup: Setup, module: Any, hidden_states: Tensor, *_: Any, layout: Layout, **__: Any
) -> tuple[Tensor, None]:
    if setup.spec.latent:
        return _latent_attention(setup, setup.spec.latent, module, hidden_states, layout), None
    parts = module.q_proj, module.k_proj, module.v_proj
    qkv, gate = setup.spec.split_gate(_projected(setup, hidden_states, parts))
    names, kind = setup.spec.names, setup.spec.attention(module.layer_idx)

    def parameter(name: str | None) -> Tensor | None:
        if name is None:
            return None
        return whole(attrgetter(name.removeprefix("self_attn."))(module)).to(qkv.dtype)

    gains = (names.q_norm, names.k_norm) if kind.qk_norm in ("head", "all") else (None, None)
    mixed = attend(setup, kind, layout, qkv, *map(parameter, (*gains, names.sinks)))
    mixed = mixed if gate is None else mixed * gate
    return module.o_proj(mixed.reshape(*hidden_states.shape[:2], -1)), None


def _latent_attention(
    setup: Setup, spec: LatentSpec, module: Any, hidden_states: Tensor, layout: Layout
) -> Any:
    def normed(x: Tensor, norm: Any) -> Tensor:
        return dense.norm(setup.kernels, x, whole(norm.weight), spec.norm_eps, centered=False)

    parts = [getattr(module, name) for name in spec.projections(setup.spec.heads)]
    queries, latents, rotary = spec.split(_projected(setup, hidden_states, parts))
    if spec.query_rank:
        queries = module.q_b_proj(normed(queries, module.q_a_layernorm))
    entries = torch.cat([normed(latents, module.kv_a_layernorm), rotary], 1)
    up = gemm_weight(setup, module.kv_b_proj).to(setup.dtype)
    terms = linear_terms(setup, [module.kv_b_proj])
    mixed = latent.attend(setup, spec.shape, layout, terms, queries, entries, up)
    return module.o_proj(mixed.reshape(*hidden_states.shape[:2], -1))


def delta_net(
    setup: Setup, module: Any, hidden_states: Tensor, *_: Any, layout: Layout, **__: Any
) -> Any:
    spec = setup.spec.delta
    assert spec
    parts = [getattr(module, name) for name in spec.projections]
    projected = spec.in_order(_projected(setup, hidden_states, parts))
    weights = (whole(attrgetter(name)(module)).to(setup.dtype) for name in DELTA_PARAMETERS)
    mixed = delta.mix(setup, layout, projected, DeltaWeights(*weights))
    return module.out_proj(mixed.view(*hidden_states.shape[:2], -1))


def _projected(setup: Setup, hidden_states: Tensor, parts: Sequence[Any]) -> Tensor:
    """[T, outputs] of linear layers that the sampler runs as one."""
    x = hidden_states.flatten(0, 1)
    if x.dtype != setup.dtype:
        raise refusal(f"a wrapper, such as FSDP2's policy, that casts activations to {x.dtype}")
    weight = torch.cat([gemm_weight(setup, part).to(x.dtype) for part in parts])
    bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
    return dense.linear(setup.kernels, x, weight, bias, terms=linear_terms(setup, parts))


def linear(setup: Setup, module: Any, x: Tensor) -> Tensor:
    terms = linear_terms(setup, [module])
    return dense.linear(setup.kernels, x, gemm_weight(setup, module), module.bias, terms=terms)


def norm(setup: Setup, module: Any, hidden_states: Tensor) -> Tensor:
    eps, centered = setup.spec.norm_eps, setup.spec.centered_norms
    return dense.norm(setup.kernels, hidden_states, whole(module.weight), eps, centered)


def mlp(setup: Setup, module: Any, x: Tensor) -> Any:
    parts = module.gate_proj, module.up_proj
    gate_up = torch.cat([gemm_weight(setup, part).to(x.dtype) for part in parts])
    inner = dense.gated_linear(setup.kernels, x, gate_up, linear_terms(setup, parts))
    return module.down_proj(inner)


def stacked_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor,
    terms: Terms | None = None,
) -> Tensor:  # fmt: skip
    """transformers' registry is global, so the setup is on the module."""
    setup: Setup = module.exact_setup
    if top_k_weights.dtype != torch.float32:
        raise refusal("FSDP2 narrowing the gates: shard experts with cast_forward_inputs=False")
    stacks = [whole(module.gate_up_proj), whole(module.down_proj)]
    if setup.spec.transposed_experts:
        stacks = [stack.mT for stack in stacks]
    biases = (getattr(module, f"{name}_proj_bias", None) for name in ("gate_up", "down"))
    return experts.experts(
        setup, terms, hidden_states, top_k_index, top_k_weights, *stacks, *biases
    )


def adapted_experts(setup: Setup, module: Any, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    """For PEFT's wrapper, whose own forward would merge the adapter into the whole stack."""
    return stacked_experts(module.get_base_layer(), x, chosen, gates, expert_terms(setup, module))


def moe_block(setup: Setup, module: Any, layer_input: Tensor) -> Any:
    """For a block whose own forward may expect the router's results in another order."""
    x = layer_input.flatten(0, 1)
    _, gates, chosen = module.router(x)
    return module.experts(x, chosen, gates).view(layer_input.shape)


def dense_moe_block(setup: Setup, module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """For a block whose own forward sends every token through every expert, mostly as zeros."""
    x = hidden_states.flatten(0, 1)
    gates, logits, chosen = module.router(x)
    return module.experts(x, chosen, gates) + module.shared_expert(x), logits


@dataclass
class LogprobRequest:
    batch: Batch
    entropy: bool
    results: list[Tensor] = field(default_factory=list)


class Head:
    """Gives float32 logits or, while `request` is set, that batch's log-probabilities."""

    def __init__(self, setup: Setup, module: Any) -> None:
        self.kernels, self.module, self.scale = setup.kernels, module, setup.spec.logit_scale
        self.request: LogprobRequest | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            weight, request = merged(self.module), self.request
            if request is None:
                return dense.linear(self.kernels, hidden, weight, dtype=torch.float32)
            logprobs, entropy = head.score(
                self.kernels, hidden, weight, self.scale, request.batch, request.entropy
            )
        request.results += logprobs.detach(), entropy
        return logprobs / self.scale  # The model takes these for logits, and scales them.


def forward_for(setup: Setup, family: Family, module: Any) -> Callable[..., Any] | None:
    """None for a module that keeps its own."""
    name = type(module).__name__
    own = [(ending, _BY_ROLE[role]) for ending, role in family.roles.items()]
    forward = next((f for ending, f in (*own, *_BY_ENDING.items()) if name.endswith(ending)), None)
    if forward is None:
        return None
    bound = partial(forward, setup, module)
    # Routers are objects, as they keep state between calls.
    return bound() if forward in (Router, DenseRouter) else bound


_BY_ENDING: dict[str, Callable[..., Any]] = {
    "Attention": attention,
    "GatedDeltaNet": delta_net,
    "Linear": linear,
    "MLP": mlp,
    "ParamWrapper": adapted_experts,
    "RMSNorm": norm,
    "Router": Router,
}
"""By the end of a module's class name. A family's `roles` come first."""
_BY_ROLE: dict[Role, Callable[..., Any] | None] = {
    "router": Router,
    # Experts that use transformers' experts interface need no role.
    "experts": lambda setup, *arguments: stacked_experts(*arguments),
    "moe_block": moe_block,
    "dense_router": DenseRouter,
    "dense_moe_block": dense_moe_block,
    "unchanged": None,
}
