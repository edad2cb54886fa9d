"""Tiny random models of every family, and what transformers computes with them."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

COMMON = {
    "vocab_size": 211,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
SHARED_EXPERT = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 80,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
FAMILIES = {
    "granitemoe": {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "head_dim": 32,
        "norm_topk_prob": True,
    },
    "qwen2_moe": {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 80,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 4},
    "gpt_oss": {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "sliding_window": 20,
    },
    "glm4_moe": {
        "num_hidden_layers": 3,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 32,
        "n_shared_experts": 2,
        "head_dim": 32,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "llama4_text": {
        "num_hidden_layers": 3,
        "moe_layers": [0, 2],
        "no_rope_layer_interval": 2,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size_mlp": 80,
        "head_dim": 16,
        "attention_chunk_size": 40,
        "floor_scale": 16,
    },
    "hunyuan_v1_moe": {"num_experts": 6, "moe_topk": 2, "head_dim": 16},
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT,
    "qwen3_next": DELTA | SHARED_EXPERT | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen3_5_text": DELTA | {"tie_word_embeddings": True},
    "glm4_moe_lite": LATENT | {"num_hidden_layers": 3, "q_lora_rank": 48, "v_head_dim": 48},
    "deepseek_v3": LATENT
    | {
        "q_lora_rank": None,
        "v_head_dim": 16,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 1,
        "n_shared_experts": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 256,
            "mscale": 0.8,
            "mscale_all_dim": 1.0,
        },
    },
    "llama": {"attention_bias": True},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "mistral": {"sliding_window": 20},  # No layer keeps all of its KV.
    "ministral": {
        "head_dim": 16,
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
SLOW_FAMILIES = ["qwen2", "mistral", "ministral", "qwen3_5_text", "qwen3_next", "deepseek_v3"]
"""They differ little from others, so `make test` starts no server for them."""
MOE_FAMILIES = [
    name for name, config in FAMILIES.items() if any("experts" in key for key in config)
]


def sizes_for(expert_dtype):
    """Overrides that let every family be stored in the format. Some refuse a width of 48."""
    return {"intermediate_size": 96} if expert_dtype in ("bf12", "mxfp4") else {}


def tiny_config(family, **overrides):
    return AutoConfig.for_model(family, **deepcopy({**COMMON, **FAMILIES[family], **overrides}))


def tiny_model(family, seed=0, **overrides):
    """A float32 model in which every parameter, norms and biases too, moves the output."""
    config = tiny_config(family, **overrides)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            mean, std = (1, 0.2) if "norm" in name else (0, weight.shape[-1] ** -0.5)
            if "linear_attention" in (getattr(config, "layer_types", None) or ()):
                mean = 0  # Their norms scale by 1 + weight.
            if name.endswith("linear_attn.norm.weight"):  # As loud as attention, which averages.
                mean, std = 0.4, 0.1
            if name.endswith("A_log"):  # Some heads remember for hundreds of tokens.
                mean, std = -3, 2
            weight.normal_(mean, std, generator=generator)
            if name.endswith("gate_up_proj_bias"):  # So that gpt-oss's clamps come into play.
                weight[:, :8] *= 60
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer.normal_(0, 0.1, generator=generator)
    return model


def save_tiny(folder, family, seed=0, **overrides):
    model = tiny_model(family, seed, **overrides)
    model.save_pretrained(folder)
    return model


def multimodal(model):
    """A Qwen3.5 model as it is published and as TRL loads it: beside a vision tower."""
    text = deepcopy(model.config)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text.to_dict(),
        vision_config=vision | {"out_hidden_size": text.hidden_size, "num_position_embeddings": 4},
        tie_word_embeddings=text.tie_word_embeddings,
    )
    whole = AutoModelForImageTextToText.from_config(config, dtype=model.dtype).eval()
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    return whole


def fp8_rows(weight):
    """Each row, scaled by a power of two to end in (224, 448], as E4M3."""
    scales = 2 ** (weight.double().abs().amax(-1, keepdim=True) / 448).log2().ceil()
    return (weight / scales).to(torch.float8_e4m3fn).double() * scales


def bf12_rows(weight):
    """As bfloat16, and then the nearest multiple of 2**-21 times each row's power of two."""
    weight = weight.bfloat16().double()
    exponents = weight.abs().amax(-1, keepdim=True).frexp().exponent - 1
    step = 2 ** (exponents.double() - 21)
    return (weight / step).round() * step


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def mxfp4_rows(weight):
    """Each 32 weights, scaled by a power of two to end in (3, 6], as the nearest E2M1."""
    blocks = weight.double().unflatten(-1, (-1, 32))
    scales = 2 ** (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil().clamp(min=-127)
    grid = torch.cat([E2M1[::2], E2M1[1::2]])  # Even codes first, so that they win ties.
    nearest = grid[((blocks.abs() / scales)[..., None] - grid).abs().argmin(-1)]
    return (nearest * scales).copysign(blocks).flatten(-2)


def with_rounded_experts(model, expert_dtype):
    """A copy whose experts are rounded by the format's definition, not by its code."""
    rounded_rows = {"fp8": fp8_rows, "bf12": bf12_rows, "mxfp4": mxfp4_rows}[expert_dtype]
    model, transposed = deepcopy(model), model.config.model_type in ("gpt_oss", "llama4_text")
    for name, weight in model.named_parameters():
        if weight.dim() == 3 and "experts" in name:
            rows = weight.data.mT if transposed else weight.data
            rows.copy_(rounded_rows(rows))
    return model


TIE = 1e-5  # Router scores this close may swap places in float32.


@dataclass
class Reference:
    logits: np.ndarray  # [length, vocabulary]
    logprobs: np.ndarray  # [length - 1], of each token after the first
    routes: np.ndarray  # [length - 1, MoE layers, top_k], likeliest expert first
    margins: np.ndarray  # [length - 1, MoE layers], last chosen logit minus first rejected


def choice_scores(router, hidden):
    """The scores, in float64, whose top k the router chooses; and the margin among its groups."""
    scores = hidden.double() @ getattr(router, "wg", router).weight.double().T
    margin = torch.full_like(scores[:, 0], torch.inf)
    if getattr(router, "bias", None) is not None:
        scores += router.bias
    if hasattr(router, "e_score_correction_bias"):
        scores = scores.sigmoid() + router.e_score_correction_bias
        if router.topk_group < router.num_group:
            groups = scores.view(len(scores), router.num_group, -1)
            merits = groups.topk(2).values.sum(-1)
            last, rejected = merits.topk(router.topk_group + 1).values[:, -2:].T
            groups[merits < last[:, None]] = -torch.inf
            margin = last - rejected
    return scores, margin


@torch.no_grad()
def reference(model, token_ids, temperature=1.0, tipped=None):
    """`tipped` is a (position, MoE layer) whose first rejected expert gets a hair more score."""
    router_logits, group_margins = [], []

    def record(router, inputs):
        hidden = inputs[0].reshape(len(token_ids), -1).clone()
        if tipped is not None and tipped[1] == len(router_logits):
            rejected = choice_scores(router, hidden)[0][tipped[0]].topk(router.top_k + 1)[1][-1]
            weight = getattr(router, "wg", router).weight.double()
            hidden[tipped[0]] += 10 * TIE * weight.pinverse()[:, rejected].to(hidden.dtype)
        scores, margin = choice_scores(router, hidden)
        router_logits.append(scores)
        group_margins.append(margin[:-1])
        return hidden.view_as(inputs[0]), *inputs[1:]

    routers = [m for name, m in model.named_modules() if name.endswith((".gate", ".router"))]
    hooks = [router.register_forward_pre_hook(record) for router in routers]
    ids = torch.as_tensor(token_ids, device=model.device).long()
    logits = model(ids[None], use_cache=False).logits[0].double()
    for hook in hooks:
        hook.remove()

    logprobs = (logits[:-1] / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    top_k = routers[0].top_k if routers else 0
    scores = torch.stack(router_logits, 1) if routers else torch.zeros(len(ids), 0, 1)
    ranked = torch.nn.functional.pad(scores[:-1], (0, 1), value=-torch.inf).topk(top_k + 1)
    margins = ranked.values[..., top_k - 1] - ranked.values[..., top_k]
    if routers:
        margins = margins.minimum(torch.stack(group_margins, 1))
    arrays = logits, logprobs, ranked.indices[..., :top_k], margins
    return Reference(*(array.cpu().numpy() for array in arrays))


def reference_for(rollout, model, temperature=1.0, own=None):
    """The reference that took the rollout's side of a router's tie, judged on its `own` tokens.

    On a CPU the batch changes the last bits, so about one token in a million goes either way.
    """
    ids = rollout.prompt_ids + rollout.token_ids
    own = rollout.generated if own is None else own
    plain = reference(model, ids, temperature)

    def distance(expected):
        errors = expected.logprobs[len(rollout.prompt_ids) - 1 :] - rollout.logprobs
        return np.abs(errors[own]).max(initial=0)

    ties = np.argwhere(plain.margins < TIE) if distance(plain) > 10 * TIE else []
    return min([plain, *(reference(model, ids, temperature, tie) for tie in ties)], key=distance)


def assert_same_routes(routes, expected, near_tie=1e-3):
    """The same set of experts in every row, except where the reference all but tied."""
    assert routes.shape == expected.routes.shape
    differs = (np.sort(routes) != np.sort(expected.routes)).any(-1)
    assert not (differs & (expected.margins > near_tie)).any()
