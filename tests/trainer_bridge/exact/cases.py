"""Batches, and the gradients that a loss on them gives."""

from contextlib import nullcontext

import torch

from tests.trainer_bridge.rollouts import make_rollout, route_shape
from trainer_bridge import collate, exact_logprobs, replay_routes, token_logprobs

VARIED = [
    "gpt_oss",
    "glm4_moe",
    "llama4_text",
    "hunyuan_v1_moe",
    "qwen3_5_moe_text",
    "glm4_moe_lite",
]
"""The families whose attention, gating or experts differ most from Mixtral's."""


def random_batch(model, layout="right", lengths=((5, 9), (3, 1), (60, 11)), **fields):
    """Random tokens and routes. The last expert is never used."""
    fields |= route_shape(model)
    if "experts" in fields:
        fields["experts"] -= 1
    rollouts = [
        make_rollout(*pair, seed=i, temperature=0.6 + 0.4 * (i % 3), **fields)
        for i, pair in enumerate(lengths)
    ]
    return collate(rollouts, layout=layout).to(next(model.parameters()).device)


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    defaults = {"target_modules": ["q_proj", "v_proj", "o_proj"], "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(r=4, **defaults | options))


def stock(model, batch):
    return token_logprobs(model(**batch.model_inputs()).logits, batch)


def exact(model, batch):
    return exact_logprobs(model, batch).logprobs


def differentiate(model, batch, forward):
    """Log-probabilities, and each parameter's gradient of a sum of them with mixed signs."""
    model.zero_grad()
    with nullcontext() if batch.routes is None else replay_routes(model, batch.routes):
        logprobs = forward(model, batch)
        # Weights that survive FSDP2's narrowing of the output's gradient.
        (logprobs * (batch.logprobs * 9).sin().bfloat16()).sum().backward()
    named = model.named_parameters()
    return logprobs.detach(), {name: p.grad for name, p in named if p.requires_grad}


def assert_close(result, expected):
    torch.testing.assert_close(result, expected, rtol=1e-3, atol=2e-4)
