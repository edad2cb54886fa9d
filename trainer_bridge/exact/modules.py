"""What each kind of transformers module computes in exact mode, over its own parameters.

Decoder layers keep their forward: their sums and multipliers round as the sampler's kernels do.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sampler_kernels.backends import Kernels
from sampler_kernels.operands import HeadNorms
from sampler_kernels.rope_table import rope_table
from trainer_bridge.batching import Batch
from trainer_bridge.exact import dense, experts, head
from trainer_bridge.exact.attention import attend
from trainer_bridge.exact.layout import Layout, sequence_lengths
from trainer_bridge.exact.support import head_dim, refusal
from trainer_bridge.exact.weights import merged, whole


class Decoder:
    """Around the model's own forward: lays the batch out once, for every attention layer."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype, module: Any) -> None:
        self.kernels, self.dtype, self.module, self.forward = kernels, dtype, module, module.forward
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
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass either input_ids or inputs_embeds")
        embeds = self.module.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        device, config = embeds.device, self.module.config
        if embeds.is_cuda and device.index != torch.cuda.current_device():
            raise refusal(f"{device} unless it is the current device: call torch.cuda.set_device")

        lengths = sequence_lengths(embeds.shape[:2], attention_mask, position_ids)
        if lengths.max() > len(self.cos_sin):
            table = rope_table(config, head_dim(config), 2 * int(lengths.max()))
            self.cos_sin = table.to(self.dtype).to(device)
        heads = config.num_attention_heads, config.num_key_value_heads
        with torch.autocast(device.type, enabled=False):
            return self.forward(
                inputs_embeds=embeds.to(self.dtype),
                # transformers passes a 4-D mask on as it is, and so builds none of its own.
                attention_mask=embeds.new_empty((0, 0, 0, 0), dtype=torch.bool),
                use_cache=False,
                layout=Layout(lengths, self.kernels.attention, heads, self.cos_sin),
                **options,
            )


def attention(
    kernels: Kernels, module: Any, hidden_states: Tensor, *_: Any, layout: Layout, **__: Any
) -> tuple[Tensor, None]:
    x, parts = hidden_states.flatten(0, 1), (module.q_proj, module.k_proj, module.v_proj)
    if x.dtype != layout.cos_sin.dtype:
        raise refusal(f"a wrapper, such as FSDP2's policy, that casts activations to {x.dtype}")
    weight = torch.cat([merged(part).to(x.dtype) for part in parts])
    bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
    norms = None
    if hasattr(module, "q_norm"):
        q_gain, k_gain = (whole(n.weight).to(x.dtype) for n in (module.q_norm, module.k_norm))
        norms = HeadNorms(q_gain, k_gain, module.q_norm.variance_epsilon)
    qkv = dense.linear(kernels, x, weight, bias)
    mixed = attend(kernels, layout, qkv, module.config.num_key_value_heads, norms, module.scaling)
    return module.o_proj(mixed.reshape(*hidden_states.shape[:2], -1)), None


def linear(kernels: Kernels, module: Any, x: Tensor) -> Tensor:
    return dense.linear(kernels, x, merged(module), module.bias)


def norm(kernels: Kernels, module: Any, hidden_states: Tensor) -> Tensor:
    return dense.norm(kernels, hidden_states, whole(module.weight), module.variance_epsilon)


def mlp(kernels: Kernels, module: Any, x: Tensor) -> Any:
    gate_up = torch.cat([merged(p).to(x.dtype) for p in (module.gate_proj, module.up_proj)])
    return module.down_proj(dense.gated_linear(kernels, x, gate_up))


def stacked_experts(
    kernels: Kernels, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if top_k_weights.dtype != torch.float32:
        raise refusal("FSDP2 narrowing the gates: shard experts with cast_forward_inputs=False")
    weights = whole(module.gate_up_proj), whole(module.down_proj)
    return experts.experts(kernels, hidden_states, top_k_index, top_k_weights, *weights)


def granite_block(kernels: Kernels, module: Any, layer_input: Tensor) -> Any:
    """Older transformers reads Granite's router results in reverse."""
    x = layer_input.flatten(0, 1)
    _, gates, chosen = module.router(x)
    return module.experts(x, chosen, gates).view(layer_input.shape)


class Router:
    takes_experts = True
    """Tells `replay_routes` to pass its routes in, so that their gates are the sampler's too."""

    def __init__(self, kernels: Kernels, module: Any) -> None:
        self.kernels, self.module, self.master = kernels, module, module.weight

    def __call__(self, hidden_states: Tensor, forced: Tensor | None = None) -> tuple[Tensor, ...]:
        module, x = self.module, hidden_states.flatten(0, -2)
        weight = master = whole(module.weight)
        # FSDP2 narrows what it gathers, but the sampler routes with the float32 master.
        if weight.itemsize < self.master.itemsize:
            if not hasattr(self.master, "full_tensor"):
                raise refusal("a router narrowed after make_exact: call it after fully_shard")
            master = self.master.detach().full_tensor().to(x.device)
        routes = torch.full((len(x), module.top_k), -1, dtype=torch.int16, device=x.device)
        if forced is not None:
            routes.copy_(forced)
        renormalize = getattr(module, "norm_topk_prob", True)
        return experts.route(self.kernels, x, weight, master, routes, renormalize)


@dataclass
class Request:
    batch: Batch
    entropy: bool
    results: list[Tensor] = field(default_factory=list)


class Head:
    """Gives float32 logits or, while `request` is set, that batch's log-probabilities."""

    def __init__(self, kernels: Kernels, module: Any, scale: float) -> None:
        self.kernels, self.module, self.scale = kernels, module, scale
        self.request: Request | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            weight, request = merged(self.module), self.request
            if request is None:
                return dense.linear(self.kernels, hidden, weight, dtype=torch.float32)
            logprobs, entropy = head.score(
                self.kernels, hidden, weight, self.scale, request.batch, request.entropy
            )
        request.results += logprobs.detach(), entropy
        return logprobs / self.scale  # The model goes on to scale what it takes for logits.


FORWARDS: dict[str, Callable[..., Any]] = {
    "Attention": attention,
    "GraniteMoeMoE": granite_block,
    "Linear": linear,
    "MLP": mlp,
    "RMSNorm": norm,
}
"""By the end of a module's class name."""
