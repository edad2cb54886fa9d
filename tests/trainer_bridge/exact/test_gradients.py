"""Exact mode computes what transformers computes, and so does its backward pass."""

from dataclasses import replace

import pytest
import torch

from tests.tiny import FAMILIES, sizes_for, tiny_model, with_rounded_experts
from tests.trainer_bridge.exact.cases import (
    VARIED,
    assert_close,
    differentiate,
    exact,
    random_batch,
    stock,
    with_lora,
)
from trainer_bridge import exact_logprobs, make_exact
from trainer_bridge.exact import head

ON_TORCH = {"dtype": torch.float32, "backend": "torch"}


def assert_matches_stock(model, batch):
    expected = differentiate(model, batch, stock)
    with make_exact(model, **ON_TORCH):
        assert_close(differentiate(model, batch, exact), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", ["right", "left", "packed"])
def test_float32_values_and_gradients_match_transformers(family, layout):
    """The reference pads on the right, since transformers misreads some families otherwise."""
    model = tiny_model(family)
    batch, padded = random_batch(model, layout), random_batch(model)
    expected, expected_gradients = differentiate(model, padded, stock)
    with make_exact(model, **ON_TORCH):
        logprobs, gradients = differentiate(model, batch, exact)
    assert_close(logprobs[batch.completion_mask], expected[padded.completion_mask])
    assert_close(gradients, expected_gradients)


@pytest.mark.parametrize(
    "lengths", [[(3, 14), (40, 60), (5, 27), (1, 1), (10, 10), (60, 5)], [(3, 70), (40, 33)]]
)
def test_deltanet_sequences_that_are_padded_together_keep_their_own_gradients(lengths):
    model = tiny_model("qwen3_5_moe_text")
    expected = differentiate(model, random_batch(model, "right", lengths), stock)[1]
    with make_exact(model, **ON_TORCH):
        gradients = differentiate(model, random_batch(model, "packed", lengths), exact)[1]
    assert_close(gradients, expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize(
    ("expert_dtype", "least_change"), [("fp8", 0.01), ("bf12", 0.001), ("mxfp4", 0.01)]
)
def test_quantized_experts_have_the_gradients_of_their_rounded_weights(
    family, expert_dtype, least_change
):
    model = tiny_model(family, **sizes_for(expert_dtype))
    batch = random_batch(model)
    expected = differentiate(with_rounded_experts(model, expert_dtype), batch, stock)
    assert (stock(model, batch) - expected[0]).abs().max() > least_change
    with make_exact(model, expert_dtype=expert_dtype, **ON_TORCH):
        assert_close(differentiate(model, batch, exact), expected)


@pytest.mark.parametrize("family", ["granitemoe", "olmoe", *VARIED])
def test_routers_choose_and_learn_without_replay(family):
    model = tiny_model(family)
    assert_matches_stock(model, replace(random_batch(model), routes=None))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "llama4_text"])
def test_gradient_checkpointing_changes_nothing(family, reentrant):
    model = tiny_model(family).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_matches_stock(model, random_batch(model))


@pytest.mark.parametrize(
    ("family", "trained"),
    [
        *(("qwen3_moe", name) for name in ("gate.weight", "down_proj", "q_norm", "lm_head")),
        *(("gpt_oss", name) for name in ("sinks", "router.bias", "_proj_bias")),
    ],
)
def test_frozen_parameters_are_skipped(family, trained):
    model = tiny_model(family)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_matches_stock(model, random_batch(model))


def test_lora_adapters_learn_and_can_be_disabled():
    targets = ["k_proj", "o_proj", "up_proj", "down_proj", "lm_head"]
    model = with_lora(tiny_model("llama"), target_modules=targets)
    batch = random_batch(model)
    assert_matches_stock(model, batch)
    with model.disable_adapter(), make_exact(model, **ON_TORCH):
        assert_close(exact(model, batch), stock(tiny_model("llama"), batch))


def test_hunyuans_published_config_lists_its_settings_by_layer():
    lists = {"moe_topk": [2, 2], "moe_intermediate_size": [48, 48], "num_shared_expert": [1, 1]}
    rope = {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}
    model = tiny_model("hunyuan_v1_moe", **lists, rope_scaling=rope, tie_word_embeddings=True)
    assert_matches_stock(model, random_batch(model))


def test_an_adapter_on_hunyuans_router_learns():
    model = tiny_model("hunyuan_v1_moe")
    batch = replace(random_batch(model), routes=None)
    assert_matches_stock(with_lora(model, target_modules=["wg"]), batch)


@pytest.mark.parametrize("truncated", [False, True])
def test_the_head_gives_the_same_in_pieces(monkeypatch, truncated):
    monkeypatch.setattr(head, "FORWARD_LOGITS", 1)
    monkeypatch.setattr(head, "BACKWARD_COLUMNS", 13)
    model = tiny_model("granitemoe")
    batch = random_batch(model, lengths=[(2, 100), (4, 50)])
    if truncated:  # Random tokens fall both inside and outside these supports.
        sizes = torch.tensor([0, 1, 2, 100, 210, 211])[torch.arange(102) % 6]
        batch = replace(batch, support_sizes=sizes.expand(2, -1))
    assert_matches_stock(model, batch)


def test_a_batch_without_completions_has_zero_gradients():
    model = tiny_model("qwen3_moe")
    with make_exact(model, **ON_TORCH):
        logprobs, gradients = differentiate(model, random_batch(model, lengths=[(4, 0)]), exact)
    assert not logprobs.any()
    assert not any(gradient.any() for gradient in gradients.values())


def test_entropy_and_the_balancing_loss_match_transformers():
    model = tiny_model("qwen3_moe")
    batch, router = random_batch(model), model.model.layers[0].mlp.gate.weight
    expected = model(batch.input_ids, batch.attention_mask, output_router_logits=True)
    logits = expected.logits.roll(1, dims=1) / batch.temperatures[..., None]
    entropy = torch.distributions.Categorical(logits=logits).entropy() * batch.completion_mask
    with make_exact(model, **ON_TORCH):
        output = exact_logprobs(model, batch, entropy=True, output_router_logits=True)
    assert_close((output.entropy, output.aux_loss), (entropy, expected.aux_loss))
    assert_close(*(torch.autograd.grad(o.aux_loss, router) for o in (output, expected)))


@pytest.mark.parametrize(
    ("device", "family", "masters"),
    [
        ("cpu", "qwen3_moe", torch.bfloat16),
        ("cpu", "granitemoe", torch.float32),
        pytest.param("cpu", "qwen3_5_moe_text", torch.float32, marks=pytest.mark.slow),
        pytest.param("cpu", "glm4_moe_lite", torch.float32, marks=pytest.mark.slow),
        pytest.param("cuda", "qwen3_moe", torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param("cuda", "qwen2_moe", torch.float32, marks=pytest.mark.gpu),
        *(pytest.param("cuda", name, torch.float32, marks=pytest.mark.gpu) for name in VARIED),
    ],
)
def test_bfloat16_gradients_are_as_close_to_float32_as_stock_ones(device, family, masters):
    def build(dtype):
        model = tiny_model(family).to(device)
        for weight in model.parameters():  # `model.to` would round RoPE's frequencies too.
            weight.data = weight.data.bfloat16().to(dtype)
        return model

    wide, narrow, model = map(build, (torch.float32, torch.bfloat16, masters))
    lengths = [(1, 1), (40, 260), (20, 50), (100, 200)]
    batch, padded = (random_batch(wide, layout, lengths) for layout in ("packed", "right"))
    truth, baseline = (differentiate(m, padded, stock)[1] for m in (wide, narrow))
    make_exact(model, dtype=torch.bfloat16, backend="torch" if device == "cpu" else "triton")
    with torch.autocast(device, torch.bfloat16, enabled=masters == torch.float32):
        gradients = differentiate(model, batch, exact)[1]
    errors = {name: float((gradients[name] - t).norm()) for name, t in truth.items()}
    assert all(errors[name] < 0.15 * t.norm() for name, t in truth.items()), errors
    # Both errors are rounding noise, so a small tensor's ratio scatters: the sinks' too widely.
    ratios = {
        n: errors[n] / float((baseline[n] - t).norm()) for n, t in truth.items() if t.numel() > 8
    }
    assert all(ratio < 1.6 for ratio in ratios.values()), ratios
    # transformers computes GLM's router in float32.
    assert sum(ratios.values()) / len(ratios) < (1.1 if "glm4" in family else 1.05), ratios
