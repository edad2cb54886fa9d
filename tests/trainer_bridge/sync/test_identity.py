"""The sampler serves the trainer's model, or the call fails by name."""

import asyncio
import copy

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from sampler_specs.computation import describe_computation, differences
from tests.checks import refused
from tests.tiny import FAMILIES, tiny_config, tiny_model
from tests.trainer_bridge.sync.cases import FAMILY, PROMPT, assert_identical, probe
from tests.trainer_bridge.sync.sharded_trainer import with_adapter
from trainer_bridge import AsyncSamplerClient
from trainer_bridge.sync.config_check import check_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, **parameters}}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (rope(**YARN), 'rope_type is "yarn" in the model and "default" in the sampler'),
        (rope(rope_type="dynamic", factor=2.0), 'rope_type is "dynamic" in the model and "def'),
        (rope(rope_theta=5e5), "rope_theta is 500000.0 in the model and 10000.0 in"),
        ({"rms_norm_eps": 0.01}, "rms_norm_eps is 0.01 in the model and 1e-06 in"),
        ({"num_experts_per_tok": 3}, "num_experts_per_tok is 3 in the model and 2 in"),
        ({"norm_topk_prob": False}, "norm_topk_prob is false in the model and true in"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu" in the model and "silu" in'),
        ({"use_sliding_window": True, "sliding_window": 8}, "sliding_window is 8 in the model"),
    ],
)
def test_a_model_that_computes_something_else_is_refused(client, a, overrides, cause):
    version = client.status().weight_version
    with refused("INVALID_ARGUMENT", cause):
        client.sync_weights(tiny_model(FAMILY, 1, **overrides), staging="in_place")
    assert client.status().weight_version == version
    assert_identical(probe(client), a.fresh)


def test_the_config_is_found_through_wrappers_and_read_at_every_sync(client, b):
    model = copy.deepcopy(b.model)
    wrapped = nn.ModuleDict({"module": torch.compile(with_adapter(model), backend="eager")})
    client.sync_weights(wrapped)
    model.config.rope_parameters["rope_theta"] = 20
    with refused("INVALID_ARGUMENT", "rope_theta is 20 in the model"):
        client.sync_weights(wrapped)


def test_a_multimodal_model_is_judged_by_its_text_config():
    served, model = describe_computation(tiny_config("llama4_text")), nn.Module()
    model.config = AutoConfig.for_model("llama4", text_config=tiny_config("llama4_text"))
    check_config(model, served)
    model.config.text_config.floor_scale = 32
    with refused("INVALID_ARGUMENT", "floor_scale is 32 in the model and 16 in the sampler"):
        check_config(model, served)


def test_another_family_is_refused_even_if_its_tensors_fit(client, b):
    model = copy.deepcopy(b.model)
    for family in "olmoe", "mistral":
        model.config = AutoConfig.for_model(family)
        with refused("INVALID_ARGUMENT", f'model_type is "{family}" in the model and "{FAMILY}"'):
            client.sync_weights(model)


def test_what_has_no_config_or_opts_out_or_differs_harmlessly_is_synced(client, a, b):
    other = tiny_model(FAMILY, 1, rms_norm_eps=0.01)
    bare = copy.deepcopy(other)
    for module in bare.modules():
        module.config = {"not": "transformers'"}
    harmless = {"eos_token_id": 7, "max_position_embeddings": 64, "intermediate_size": 8}
    alike = tiny_model(FAMILY, 1, hidden_act="swish", **harmless, **rope(rope_theta=10000))
    alike.config.quantization_config, alike.config.dtype = {"dequantize": True}, torch.bfloat16
    for source, options in [
        (other, {"check_config": False}),
        (other.state_dict(), {}),
        (other.named_parameters(), {}),
        (bare, {}),
        (alike, {}),
    ]:
        client.sync_weights(a.model)
        client.sync_weights(source, **options)
        assert_identical(probe(client), b.fresh)
    check_config(other, served={})  # As from an older server.


def changed(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value * 8, value + 1] if value < 100 else [value * 8]  # YaRN rounds small changes.
    if isinstance(value, list):
        return [value[::-1], value[1:] + value[:1], [0]]
    return [value * 3 + 0.1] if isinstance(value, float) else [8, 0.5] * (value is None)


def neighbours(settings):
    """Each setting's name, with the settings in which only it is changed."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from ((key, {**settings, name: inner}) for key, inner in neighbours(value))
        else:
            yield from ((name, {**settings, name: other}) for other in changed(value))


@torch.no_grad()
def logits(config, state):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.load_state_dict(state)
    return model(torch.tensor([PROMPT[:60]]), use_cache=False).logits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3", rope(**YARN, beta_fast=4.0, beta_slow=1.0, attention_factor=1.1, truncate=True)),
        ("qwen3", rope(**YARN, mscale=1.0, mscale_all_dim=0.5)),
        ("llama", rope(**LLAMA3)),
        ("llama", rope(rope_type="linear", factor=2.0)),
        ("hunyuan_v1_moe", rope(rope_type="dynamic", alpha=50.0, factor=1.0)),
    ],
)
def test_a_setting_is_refused_by_name_just_if_it_changes_transformers_logits(family, overrides):
    model = tiny_model(family, **overrides)
    served, state = describe_computation(model.config), model.state_dict()
    expected, settings = logits(model.config, state), model.config.to_dict()
    for name in "model_type", "dtype", "tie_word_embeddings":  # Ties are checked by value.
        settings.pop(name)
    tried, wrong = 0, []
    for name, other in neighbours(settings):
        try:
            config = tiny_config(family, **other)
            same = torch.equal(logits(config, state), expected)
        except Exception:  # transformers refuses the value, or the weights no longer fit.
            continue
        tried, found = tried + 1, "; ".join(differences(config, served))
        if found if same else name not in found:
            wrong.append((name, same, found))
    assert not wrong and tried > 10


def test_an_exclusive_async_client_gets_only_its_own_weights(server, client, a, b):
    async def main():
        async with AsyncSamplerClient(server.address, exclusive=True) as mine:
            await mine.sync_weights(b.model)
            assert await mine.synced_last()
            await mine.generate([PROMPT], max_new_tokens=1)
            client.sync_weights(a.model)
            assert not await mine.synced_last()
            for call in mine.generate, mine.score:
                with refused("FAILED_PRECONDITION", "sync"):
                    await call([PROMPT])

    asyncio.run(main())
