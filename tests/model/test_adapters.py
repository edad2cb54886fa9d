"""Adapters in their slots compute what PEFT computes, and all others are refused by name."""

import re
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import IA3Config, get_peft_model

from sampler.api import ScoreRequest
from sampler.errors import StartupError, WeightError
from sampler.model.adapter_check import AdapterRoom
from sampler.model.adapter_slots import AdapterSlots
from sampler.model.weights import allocate_weights
from sampler_specs.reading import read_spec
from tests.checks import refused
from tests.engines import random_tokens, run, start_engine
from tests.lora import adapted, load, saved
from tests.tiny import (
    FAMILIES,
    MOE_FAMILIES,
    multimodal,
    save_tiny,
    sizes_for,
    tiny_model,
    with_rounded_experts,
)
from trainer_bridge.sync.adapters import read_adapter

SEQUENCES = {slot: random_tokens(20 + slot) for slot in (2, -1, 0)}


def scores_by_slot(engine):
    """One batch, whose sequences are told apart by their lengths."""
    launch, slots = engine.runner.launch, {len(t) - 1: slot for slot, t in SEQUENCES.items()}
    engine.runner.launch = lambda plan: launch(
        replace(plan, adapters=np.array([slots[count] for count in plan.counts], np.int32))
    )
    scores = run(engine, *(ScoreRequest(tokens=tokens) for tokens in SEQUENCES.values()))
    engine.runner.launch = launch
    return {slot: score.logprobs for slot, score in zip(SEQUENCES, scores, strict=True)}


@torch.no_grad()
def expected_scores(model, slot):
    ids = torch.tensor(SEQUENCES[slot])
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(1).gather(1, ids[1:, None])[:, 0].numpy()


def assert_base_is_compared(engine, model):
    adapter = read_adapter(deepcopy(model), "default", frozen_base=True)
    adapter.check_base(engine.weights.excerpts)
    last = [key for key in adapter.base if re.search(r"(o|out)_proj\.base_layer\.weight", key)][-1]
    adapter.base[last].data[0, 3] *= 1.02
    with refused("INVALID_ARGUMENT", rf"layers\.{engine.spec.layers - 1}\..*_proj.weight differs"):
        adapter.check_base(engine.weights.excerpts)


def assert_serves(engine, models):
    for slot, model in models.items():
        if slot >= 0:
            load(engine.runner.adapters, slot, model)
    for slot, scores in scores_by_slot(engine).items():
        np.testing.assert_allclose(scores, expected_scores(models[slot], slot), atol=3e-4)
        if slot >= 0:
            assert np.abs(scores - expected_scores(models[-1], slot)).max() > 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_two_adapters_and_the_base_in_one_batch_match_peft(tmp_path, family):
    base, experts = save_tiny(tmp_path, family), family in MOE_FAMILIES
    patterns = {"rank_pattern": {"o_proj": 7}, "alpha_pattern": {r"1\..*down_proj": 20}}
    models = {
        -1: base,
        0: adapted(base, 1, experts=experts),
        2: adapted(base, 2, experts=experts, r=3, use_rslora=True, **patterns),
    }
    room = {"max_adapters": 3, "max_adapter_rank": 8, "adapter_experts": experts}
    with start_engine(tmp_path, **room) as engine:
        assert_serves(engine, models)
        assert_base_is_compared(engine, models[0])


@pytest.mark.parametrize("expert_dtype", ["fp8", "bf12", "mxfp4"])
def test_an_adapter_is_added_to_packed_experts_unrounded(tmp_path, expert_dtype):
    base = save_tiny(tmp_path, "gpt_oss", **sizes_for(expert_dtype))
    base = with_rounded_experts(base, expert_dtype)
    only_down = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    models = {-1: base, 0: adapted(base, experts=True), 2: adapted(base, **only_down)}
    room = {"max_adapters": 3, "adapter_experts": True}
    with start_engine(tmp_path, expert_dtype=expert_dtype, **room) as engine:
        assert_serves(engine, models)


def test_a_slot_keeps_nothing_of_its_last_adapter(tmp_path):
    base = save_tiny(tmp_path, "qwen3_5_moe_text")
    small = adapted(multimodal(base), r=2, target_modules=["v_proj", "in_proj_a", "qkv"])
    with start_engine(tmp_path, max_adapters=3) as engine:
        assert_serves(engine, {-1: base, 0: adapted(base, r=9), 2: adapted(base, 1)})
        engine.runner.adapters.clear(2)
        load(engine.runner.adapters, 0, small)
        scores = scores_by_slot(engine)
        assert_base_is_compared(engine, adapted(multimodal(base), target_modules=["out_proj"]))
    np.testing.assert_allclose(scores[0], expected_scores(small, 0), atol=3e-4)
    np.testing.assert_allclose(scores[2], expected_scores(base, 2), atol=3e-4)


def check(model, config, tensors):
    spec = read_spec(model.config)
    weights = allocate_weights(spec, torch.device("meta"), torch.float32)
    slots = AdapterSlots(spec, weights, AdapterRoom(1, 8, experts=False))
    return slots.check(config, {name: tensor.shape for name, tensor in tensors.items()})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"r": 9}, "does not fit: it has rank 9 .* --max-adapter-rank 8"),
        ({"experts": True}, "does not fit: .*experts.* without --adapter-experts"),
        ({"use_dora": True}, "use_dora cannot be served unmerged: use sync_weights"),
        ({"modules_to_save": ["norm"]}, "modules_to_save cannot be served unmerged"),
        ({"bias": "all"}, "bias='all' cannot be served unmerged"),
        ({"lora_bias": True}, "lora_bias cannot be served unmerged"),
        ({"init_lora_weights": "pissa"}, "changes the base weights, cannot be served unmerged"),
        ({"target_modules": ["lm_head"]}, "lm_head.* cannot be served unmerged"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* cannot be served unmerged"),
        ({"target_parameters": ["gate.weight"]}, "mlp.gate cannot be served unmerged"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(options, message):
    model = tiny_model("qwen3_moe")
    with pytest.raises(WeightError, match=message):
        check(model, *saved(adapted(model, **options)))


def test_so_is_an_adapter_that_is_broken_or_for_another_model():
    model = tiny_model("llama")
    config, tensors = saved(adapted(model))
    other = IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    cases = {
        "peft_type .*IA3": saved(get_peft_model(tiny_model("llama"), other)),
        "do not match this model's": saved(adapted(tiny_model("llama", hidden_size=32))),
        "layers.2.* this model lacks": saved(adapted(tiny_model("llama", num_hidden_layers=3))),
        "only one of lora_A and lora_B": (config, dict(list(tensors.items())[1:])),
        "no LoRA factors": (config, {}),
        "rank 5, its tensors 4": (config | {"r": 5}, tensors),
        "lora_alpha .* must be a number": (config | {"lora_alpha": None}, tensors),
        "alpha_pattern is invalid": (config | {"alpha_pattern": {"(": 1}}, tensors),
    }
    for message, adapter in cases.items():
        with pytest.raises(WeightError, match=message):
            check(model, *adapter)


def test_room_that_cannot_be_had_is_refused_at_start_up(tmp_path):
    save_tiny(tmp_path, "llama")
    cases = {
        "--max-adapters must be 0 or more": {"max_adapters": -1},
        "--max-adapter-rank must be at least 1": {"max_adapters": 1, "max_adapter_rank": 0},
        "--adapter-experts needs --max-adapters": {"adapter_experts": True},
        "needs a model with experts": {"max_adapters": 1, "adapter_experts": True},
        "room for adapters takes": {"max_adapters": 10**9},
    }
    for message, options in cases.items():
        with pytest.raises(StartupError, match=message):
            start_engine(tmp_path, **options)
