"""Qwen3.5 as it is published and as TRL trains it: a language model beside a vision tower."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.engines import random_tokens
from tests.model.test_checkpoint import assert_serves
from tests.model.test_folders import assert_serves_adapter
from tests.servers import serve
from tests.tiny import multimodal, reference, tiny_model
from tests.trainer_bridge.digits import save_digit_model
from tests.trainer_bridge.exact.cases import assert_close, differentiate, exact, random_batch, stock
from tests.trainer_bridge.sync.test_adapters import trained
from trainer_bridge import SamplerClient, make_exact

MOE, DENSE = "qwen3_5_moe_text", "qwen3_5_text"
BOTH = pytest.mark.parametrize("family", [MOE, DENSE])


@BOTH
def test_a_published_folder_is_served_without_its_vision_and_draft_tensors(family, tmp_path):
    multimodal(model := tiny_model(family)).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {"mtp.fc.weight": torch.ones(64, 128)}
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    text = config["text_config"]
    del text["tie_word_embeddings"]  # transformers reads the outer one.
    text |= {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "mlp_only_layers": []}
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_serves(tmp_path, model)


@pytest.mark.slow
@BOTH
def test_it_syncs_whole_and_with_adapters_which_are_also_served_from_their_folder(family, tmp_path):
    tokens = random_tokens(40)

    def assert_synced(model, **options):
        client.sync_weights(model, **options)
        expected = reference(model, tokens).logprobs
        np.testing.assert_allclose(client.score([tokens])[0].logprobs, expected, atol=1e-3)

    multimodal(tiny_model(family)).save_pretrained(tmp_path / "base")
    base = AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    adapted = trained(base, LoraConfig(target_modules="all-linear"))
    assert any("visual" in name and "lora" in name for name in adapted.state_dict())
    with serve(tmp_path / "base") as server, SamplerClient(server.address) as client:
        assert_synced(adapted)
        for seed in 1, 2:
            assert_synced(multimodal(tiny_model(family, seed)), delta=True)
        unused = {"mtp.fc.weight": torch.full((64, 128), torch.nan)}
        state = multimodal(tiny_model(family)).state_dict() | unused
        for staging in "host", "in_place":  # The sampler checks the values, and then the trainer.
            assert client.sync_weights(state, staging=staging) == client.status().weight_version
    adapted.save_pretrained(tmp_path / "adapter")
    assert_serves_adapter(tmp_path / "adapter", adapted)


def test_exact_mode_matches_transformers_and_leaves_the_vision_tower_alone():
    model = multimodal(tiny_model(MOE))
    model.model.visual.requires_grad_(False)
    expected = differentiate(model, random_batch(model), stock)[1]
    with make_exact(model, dtype=torch.float32, backend="torch"):
        assert_close(differentiate(model, random_batch(model, "packed"), exact)[1], expected)
        assert not any("forward" in vars(module) for module in model.model.visual.modules())
        with pytest.raises(ValueError, match="exact mode does not support images"):
            model(torch.ones((1, 4), dtype=int), position_ids=torch.arange(4).expand(3, 1, 4))


@pytest.mark.slow
def test_trl_trains_it_with_replay_and_resumes(tmp_path):
    from tests.trainer_bridge.trl.cases import logged, new_trainer
    from tests.trainer_bridge.trl.resuming import assert_resumes

    def options():
        return {"processing_class": PreTrainedTokenizerFast.from_pretrained(folder)}

    multimodal(save_digit_model(folder := tmp_path / "model", MOE)).save_pretrained(folder)
    with serve(folder, "--kv-tokens", 16384) as server:
        trainer = new_trainer(folder, server.address, tmp_path / "run", options())
        assert hasattr(trainer.model.model, "visual")
        trainer.train()
        assert max(logged(trainer, "mismatch/max_gap")) < 1e-3
        assert max(logged(trainer, "mismatch/routes_differing")) < 0.01
        assert_resumes(folder, server.address, tmp_path, 1, options, beta=0.1)
