import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Llama4Config, Llama4ForConditionalGeneration

from benchmarks.workloads import weight_distribution
from sampler.api import ScoreRequest
from sampler.errors import StartupError
from tests.engines import random_tokens, run, start_engine
from tests.tiny import MOE_FAMILIES, reference, save_tiny, tiny_config, tiny_model

FP8 = {"quant_method": "fp8"}


def assert_serves(folder, model):
    tokens = random_tokens(20)
    with start_engine(folder) as engine:
        (score,) = run(engine, ScoreRequest(tokens=tokens))
    np.testing.assert_allclose(score.logprobs, reference(model, tokens).logprobs, atol=1e-4)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_stacked_experts_load(family, tmp_path):
    model = save_tiny(tmp_path, family)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_serves(tmp_path, model)


def test_draft_layers_are_left_unread(tmp_path):
    model = save_tiny(tmp_path, "glm4_moe")
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        tensors | {"model.layers.3.enorm.weight": torch.ones(64)}, tmp_path / "model.safetensors"
    )
    assert_serves(tmp_path, model)


def test_the_language_model_of_a_multimodal_llama4_is_served(tmp_path):
    model = tiny_model("llama4_text")
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    vision |= dict.fromkeys(
        ["projector_input_dim", "projector_output_dim", "vision_output_dim"], 32
    )
    whole = Llama4ForConditionalGeneration(
        Llama4Config(text_config=model.config, vision_config=vision | {"intermediate_size": 128})
    )
    whole.language_model.load_state_dict(model.state_dict())
    whole.save_pretrained(tmp_path)
    assert_serves(tmp_path, model)


def test_fp8_is_refused_for_a_model_without_experts(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="needs a model with experts"):
        start_engine(tmp_path, random_weights=True, expert_dtype="fp8")


def test_bf12_is_refused_for_rows_that_it_cannot_pack(tmp_path):
    tiny_config("mixtral").save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"bf12 needs .* multiples of 32, not 64 and 48"):
        start_engine(tmp_path, random_weights=True, expert_dtype="bf12")


def test_a_sharded_checkpoint_loads_and_a_lost_shard_is_named(tmp_path):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert_serves(tmp_path, model)
    shards[1].write_bytes(shards[1].read_bytes()[:-9])
    with pytest.raises(StartupError, match=shards[1].name):
        start_engine(tmp_path)
    shards[1].unlink()
    with pytest.raises(StartupError, match=shards[1].name):
        start_engine(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "gpt2"}, "gpt2"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("olmoe", {"sliding_window": 128}, "sliding_window"),
        ("mixtral", {"sliding_window": -1}, "sliding_window"),
        ("mixtral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "awq"}}, "quant_method = 'awq'"),
        ("qwen3", {"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed"),
        ("qwen3", {"quantization_config": FP8 | {"expert_dtype": "fp4"}}, "expert_dtype = 'fp4'"),
        ("qwen3", {"quantization_config": FP8 | {"weight_block_size": [0, 8]}}, "block_size"),
        ("gpt_oss", {"sliding_window": None}, "sliding_window"),
        ("glm4_moe", {"n_group": 5}, "n_group"),
        ("hunyuan_v1_moe", {"moe_topk": [2, 3]}, "moe_topk"),
        ("hunyuan_v1_moe", {"use_cla": True}, "use_cla"),
        ("hunyuan_v1_moe", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(family, changes, named, tmp_path):
    tiny_config(family).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=named):
        start_engine(tmp_path, random_weights=True)


UP = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(UP), f"missing tensors: {UP}$"),
        (lambda t: t.update({UP + "s": t.pop(UP)}), f"unknown tensors: {UP}s; missing"),
        (lambda t: t.update({UP: t[UP].T.contiguous()}), rf"{UP} is \[64, 32\], not \[32, 64\]"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), "quantized"),
        (
            lambda t: t.update({"model.layers.0.mlp.experts.down_proj": torch.ones(8, 64, 32)}),
            "same weights",
        ),
        (lambda t: t.update({"lm_head.weight": torch.ones(210, 64)}), r"not \[211, 64\]"),
        (lambda t: t.update({"lm_head.bias": torch.ones(211)}), "unknown tensors: lm_head.bias"),
        (lambda t: t.update({"module." + UP: t[UP]}), f"both name {UP}"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(edit, message, tmp_path):
    save_tiny(tmp_path, "qwen3_moe", tie_word_embeddings=True)
    tensors = load_file(tmp_path / "model.safetensors")
    edit(tensors)
    save_file({name: t.clone() for name, t in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        start_engine(tmp_path)


def test_eos_is_every_id_that_the_checkpoint_declares(tmp_path):
    save_tiny(tmp_path, "llama")
    edit_json(tmp_path / "generation_config.json", eos_token_id=[7, 9])
    with start_engine(tmp_path) as engine:
        assert engine.spec.eos_token_ids == {2, 7, 9}


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "qwen3_5_moe_text", "glm4_moe_lite"])
def test_random_weights_are_those_that_the_benchmark_gives_other_engines(family, tmp_path):
    (config := tiny_config(family)).save_pretrained(tmp_path)
    with start_engine(tmp_path, random_weights=True) as engine:
        weight_map = engine.runner.weight_map
        for name in weight_map.shapes:
            values = weight_map.pieces(name)[0].targets[0].view(torch.float32)
            mean, std = weight_distribution(name, config)
            spread = (values - mean).square().mean().sqrt()
            few = name.endswith(("dt_bias", "e_score_correction_bias", "shared_expert_gate.weight"))
            assert abs(spread - std) <= std * (3 / (2 * len(values)) ** 0.5 if few else 0.15), name
