"""Whatever PEFT can merge reaches the sampler, and the trainer's model stays as it was."""

import copy

import numpy as np
import peft
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.checks import assert_follows, refused
from tests.tiny import tiny_model
from tests.trainer_bridge.sync.cases import assert_identical, probe
from trainer_bridge.sync import sources

ATTENTION = {"target_modules": ["q_proj", "o_proj"]}
METHODS = {
    "dora": LoraConfig(use_dora=True, target_modules=["q_proj", "embed_tokens", "lm_head"]),
    "tokens": LoraConfig(trainable_token_indices=[3, 10], **ATTENTION),
    "ia3": peft.IA3Config(feedforward_modules=["o_proj"], **ATTENTION),
    "loha": peft.LoHaConfig(**ATTENTION),
    "oft": peft.OFTConfig(oft_block_size=8, **ATTENTION),
    "vera": peft.VeraConfig(r=4, **ATTENTION),
    "norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
}


def trained(model, config):
    torch.manual_seed(0)
    model = get_peft_model(copy.deepcopy(model), copy.deepcopy(config)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("method", METHODS)
def test_the_sampler_serves_pefts_own_merge(client, b, method):
    model = trained(b.model, METHODS[method])
    client.sync_weights(model)
    rollout = probe(client)
    assert np.abs(rollout.logprobs - b.fresh.logprobs).max() > 0.01
    with model.disable_adapter():
        client.sync_weights(model)
    assert_identical(probe(client), b.fresh)
    assert_follows(rollout, model.merge_and_unload())


def test_a_model_that_the_user_merged_is_not_merged_again(client, b):
    model = trained(b.model, METHODS["dora"])
    model.merge_adapter()
    client.sync_weights(model)
    assert_follows(probe(client), model.unload())


def test_a_bfloat16_base_never_drifts(client, b):
    model = trained(b.model, METHODS["dora"])
    for weight in model.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.bfloat16()
    before = copy.deepcopy(model.state_dict())
    client.sync_weights(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_follows(probe(client), model.float().merge_and_unload())


@torch.no_grad()
def test_biases_are_merged_too():
    model = trained(tiny_model("qwen2_moe"), LoraConfig(lora_bias=True, target_modules=["q_proj"]))
    sent = {entry.name: entry.load().clone() for entry in sources.read(model).entries}
    torch.testing.assert_close(sent, dict(model.merge_and_unload().state_dict()))


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LoraConfig(lora_bias=True, **ATTENTION), "q_proj.weight.*has no bias"),
        (LoraConfig(alora_invocation_tokens=[1], task_type="CAUSAL_LM", **ATTENTION), "aLoRA"),
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PromptTuning"),
    ],
)
def test_what_peft_cannot_merge_is_refused(client, b, config, cause):
    with refused("INVALID_ARGUMENT", f"PEFT cannot merge.*{cause}"):
        client.sync_weights(trained(b.model, config))


TIED = [
    {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    {"target_modules": ["lm_head"]},
    {"target_modules": ["embed_tokens"]},
    {"target_modules": ["embed_tokens", "lm_head"]},
]


@pytest.mark.parametrize("options", TIED)
def test_adapters_that_would_untie_weights_are_refused_before_any_training(tied, options):
    client, weights = tied
    with refused("INVALID_ARGUMENT", "ensure_weight_tying"):
        client.sync_weights(get_peft_model(copy.deepcopy(weights.model), LoraConfig(**options)))


@pytest.mark.parametrize(
    "options", [*TIED, {"target_modules": ["q_proj"], "trainable_token_indices": [3, 10]}]
)
@torch.no_grad()
def test_adapters_that_keep_the_tie_are_synced(tied, options):
    client, weights = tied
    model = trained(weights.model, LoraConfig(ensure_weight_tying=True, **options))
    client.sync_weights(model)
    plain, ids = copy.deepcopy(weights.model), torch.tensor([[3, 10, 17, 24]])
    plain.load_state_dict({entry.name: entry.load() for entry in sources.read(model).entries})
    torch.testing.assert_close(plain(ids).logits, model(ids).logits, atol=1e-4, rtol=0)
