"""Turning exact mode on and off, under wrappers, and what it refuses."""

import copy

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny import tiny_model
from tests.trainer_bridge.exact.cases import (
    assert_close,
    differentiate,
    exact,
    random_batch,
    stock,
    with_lora,
)
from trainer_bridge import exact_logprobs, make_exact, replay_routes

ON_TORCH = {"dtype": torch.float32, "backend": "torch"}
IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture
def model():
    return tiny_model("qwen3_moe")


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_undoing_leaves_no_trace_and_other_models_never_change(family):
    model = tiny_model(family)
    sibling = AutoModelForCausalLM.from_config(model.config)
    sibling.load_state_dict(model.state_dict())
    before, attributes = model(IDS).logits, [set(vars(module)) for module in model.modules()]
    undo = make_exact(model, dtype=torch.bfloat16, backend="torch")
    assert not torch.equal(model(IDS).logits, before)
    assert torch.equal(sibling(IDS).logits, before)
    assert model.state_dict().keys() == sibling.state_dict().keys()
    with pytest.raises(RuntimeError, match="already"):
        make_exact(model, **ON_TORCH)
    undo.close()
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(model(IDS).logits, before)
    with pytest.raises(RuntimeError, match="make_exact first"):
        exact_logprobs(model, random_batch(model))


def test_a_copy_computes_with_its_own_weights(model):
    with make_exact(model, **ON_TORCH):
        before, twin = model(IDS).logits, copy.deepcopy(model)
        model.load_state_dict(tiny_model("qwen3_moe", seed=1).state_dict())
        assert torch.equal(twin(IDS).logits, before)


def test_the_usual_call_still_gives_logits_and_a_loss():
    model = tiny_model("granitemoe")
    expected = model(IDS, labels=IDS)
    with make_exact(model, **ON_TORCH):
        output = model(IDS, labels=IDS)
        padded = model(IDS.roll(1, 1), attention_mask=torch.tensor([[0, 1, 1, 1]])).logits
    assert_close((output.logits, output.loss), (expected.logits, expected.loss))
    assert_close(padded[:, 1:], expected.logits[:, :3])


def test_ddp_finds_every_parameter(model):
    batch = random_batch(model)
    expected = copy.deepcopy(differentiate(model, batch, stock))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        with make_exact(wrapped, **ON_TORCH):
            for _ in range(2):
                assert_close(differentiate(model, batch, lambda _, b: exact(wrapped, b)), expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("olmoe", {"sliding_window": 8}),
        ("mixtral", {"router_jitter_noise": 0.1}),
        ("olmoe", {"clip_qkv": 8.0}),
        ("llama", {"attention_dropout": 0.1}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"mlp_bias": True}),
        ("qwen3", {"head_dim": 512}),
        ("qwen3_moe", {"moe_intermediate_size": 20}),
    ],
)
def test_a_setting_that_it_would_ignore_is_refused(family, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        make_exact(tiny_model(family, **setting), **ON_TORCH)


def test_models_that_it_cannot_make_exact_are_refused(model):
    other = AutoConfig.for_model("gpt2", n_layer=1, n_embd=8, n_head=1, vocab_size=8)
    with pytest.raises(ValueError, match="model_type 'gpt2'"):
        make_exact(AutoModelForCausalLM.from_config(other), **ON_TORCH)
    with pytest.raises(ValueError, match="causal language model"):
        make_exact(model.model, **ON_TORCH)
    with pytest.raises(ValueError, match="pass the sampler's dtype"):
        make_exact(model, backend="torch")
    with pytest.raises(ValueError, match="'mxfp4' or 'fp8' or 'bf12' or 'float32', not 'int4'"):
        make_exact(model, expert_dtype="int4", **ON_TORCH)
    with pytest.raises(ValueError, match=r"bf12 needs .* multiples of 32, not 64 and 48"):
        make_exact(tiny_model("mixtral"), expert_dtype="bf12", **ON_TORCH)
    with pytest.raises(ValueError, match=r"adapter on .*, which is a router"):
        make_exact(with_lora(tiny_model("llama4_text"), target_modules=["router"]), **ON_TORCH)
    replay = replay_routes(model, random_batch(model).routes)
    with replay, pytest.raises(ValueError, match="replay_routes after make_exact"):
        make_exact(model, **ON_TORCH)
    assert not any("forward" in vars(module) for module in model.modules())
    with make_exact(model, **ON_TORCH):
        model.model.layers[1].compile(backend="eager")
        with pytest.raises(ValueError, match=r"torch\.compile, which model\.layers\.1"):
            exact_logprobs(model, random_batch(model))
    model = tiny_model("llama")
    model.model.norm = torch.nn.LayerNorm(64)
    with pytest.raises(ValueError, match=r"model\.norm, which is a LayerNorm"):
        make_exact(model, **ON_TORCH)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"use_cache": True}, "use_cache"),
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]])}, r"position 1 \(row 0, column 2\)"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "attention_mask"),
        ({"position_ids": IDS}, "starts at position 5"),
    ],
)
def test_inputs_that_it_cannot_make_exact_are_refused(model, inputs, cause):
    with make_exact(model, **ON_TORCH), pytest.raises(ValueError, match=cause):
        model(IDS, **inputs)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_dropout": 0.1}, "lora_dropout"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, r"mlp\.experts: pass merge_lora=False"),
    ],
)
def test_adapters_that_are_no_plain_sum_are_refused(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_exact(with_lora(model, **options), **ON_TORCH)


def test_an_adapter_added_later_is_refused(model):
    with make_exact(model, **ON_TORCH), pytest.raises(ValueError, match="added after make_exact"):
        exact_logprobs(with_lora(model), random_batch(model))


def test_generate_is_refused(model):
    with make_exact(model, **ON_TORCH), pytest.raises(ValueError, match="undo it to call generate"):
        model.generate(IDS, max_new_tokens=1)
