"""Folders as transformers, PEFT and TRL leave them are served as those libraries read them."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from sampler.api import ScoreRequest
from sampler.errors import InvalidRequestError, StartupError
from sampler.gateway.folders import read_weights
from sampler.model.checkpoint import Checkpoint
from tests.engines import random_tokens, run, start_engine
from tests.model.test_checkpoint import assert_serves, edit_json
from tests.model.test_hub import COMMIT
from tests.servers import serve
from tests.tiny import FAMILIES, reference, save_tiny, sizes_for, tiny_model
from tests.trainer_bridge.digits import save_digit_model
from tests.trainer_bridge.sync.test_adapters import ATTENTION, METHODS, TIED, trained
from trainer_bridge import SamplerClient

SLOW = pytest.mark.slow
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def from_pretrained(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def scores(client):
    return client.score([random_tokens(30)])[0].logprobs


@pytest.mark.parametrize("differs", [True, False])
def test_a_head_beside_a_tied_config_is_kept_if_it_differs(differs, tmp_path):
    model = tiny_model("qwen3")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.roll(int(differs), 0))
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_serves(tmp_path, from_pretrained(tmp_path))
    with start_engine(tmp_path) as engine:
        assert bool(engine.runner.weight_map.ties) != differs


@SLOW
def test_ranks_with_an_untied_head_take_syncs_and_sleep(tmp_path):
    first, second = (tiny_model("granitemoe", seed, tie_word_embeddings=False) for seed in (0, 1))
    first.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    with serve(tmp_path, "--expert-parallel", 2) as server, SamplerClient(server.address) as client:
        for model in from_pretrained(tmp_path), tiny_model("granitemoe"), second:
            client.sleep()
            client.wake()
            if model.lm_head.weight.ne(first.lm_head.weight).any():
                client.sync_weights(model)
            expected = reference(model, random_tokens(30)).logprobs
            np.testing.assert_allclose(scores(client), expected, atol=1e-4)


def test_the_names_of_a_wrapped_model_are_read(tmp_path):
    model = save_tiny(tmp_path, "mixtral")
    wrapped = {
        "module._orig_mod." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): tensor
        for name, tensor in model.state_dict().items()
    }
    save_file(wrapped, tmp_path / "model.safetensors")
    assert_serves(tmp_path, model)


def test_a_decoder_saved_without_its_tied_head_is_served(tmp_path):
    tiny_model("granitemoe").model.save_pretrained(tmp_path)
    assert_serves(tmp_path, from_pretrained(tmp_path))


def test_kimi_k2_is_served_without_running_its_code_and_takes_syncs(tmp_path):
    model = save_tiny(tmp_path, "deepseek_v3")
    (tmp_path / "custom.py").write_text("raise SystemExit('the checkpoint ran its own code')")
    code = {"AutoConfig": "custom.DeepseekV3Config"}
    edit_json(tmp_path / "config.json", model_type="kimi_k2", auto_map=code)
    trained = type(model).from_pretrained(tmp_path)
    trained.get_decoder().norm.weight.data *= 2
    assert trained.config.model_type == "kimi_k2"
    with serve(tmp_path) as server, SamplerClient(server.address) as client:
        for each in model, trained:
            expected = reference(each, random_tokens(30)).logprobs
            np.testing.assert_allclose(scores(client), expected, atol=1e-4)
            client.sync_weights(trained)


def test_a_value_head_is_left_out_with_a_warning(tmp_path, caplog):
    model = tiny_model("llama")
    model.v_head = torch.nn.Linear(64, 1)
    model.save_pretrained(tmp_path)
    assert_serves(tmp_path, from_pretrained(tmp_path))
    assert "not part of the language model: v_head" in caplog.text


@pytest.mark.parametrize("shards", [1, 2])
def test_pickled_weights_are_served(shards, tmp_path):
    model = tiny_model("granitemoe")
    model.config.save_pretrained(tmp_path)
    state = model.state_dict()
    files = {name: f"part-{i % 2}.bin" for i, name in enumerate(state)}
    if shards == 1:
        files = dict.fromkeys(state, "pytorch_model.bin")
    else:
        index = {"metadata": {}, "weight_map": files}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, tmp_path / file)
    assert_serves(tmp_path, from_pretrained(tmp_path))
    for content, cause in (model, "cannot read"), ({"model": state}, "not hold a state dict"):
        torch.save(content, tmp_path / file)
        with pytest.raises(StartupError, match=cause):
            start_engine(tmp_path)


def save_adapter(tmp_path, family, config, vocab_size=None, **overrides):
    """Returns the model as its trainer had it."""
    save_tiny(tmp_path / "base", family, **overrides)
    base = from_pretrained(tmp_path / "base")
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = trained(base, config)
    model.save_pretrained(tmp_path / "adapter")
    return model


def assert_serves_adapter(folder, model):
    """Against PEFT's unmerged forward pass."""
    tokens = torch.tensor(
        [3, 10, *random_tokens(20), model.config.get_text_config().vocab_size - 1]
    )
    with start_engine(folder) as engine:
        (score,) = run(engine, ScoreRequest(tokens=tokens.tolist()))
    with torch.no_grad():
        logprobs = model(input_ids=tokens[None]).logits[0, :-1].log_softmax(-1)
    np.testing.assert_allclose(
        score.logprobs, logprobs.gather(1, tokens[1:, None])[:, 0], atol=1e-3
    )


def test_a_lora_checkpoint_is_served(tmp_path):
    model = save_adapter(tmp_path, "qwen3_moe", LoraConfig(target_parameters=EXPERTS, **ATTENTION))
    assert_serves_adapter(tmp_path / "adapter", model)


ADAPTERS = {
    **{name: ("qwen3_moe", config) for name, config in METHODS.items()},
    **{name: (name, LoraConfig(target_modules="all-linear")) for name in FAMILIES},
    "llama4_text": ("llama4_text", LoraConfig(**ATTENTION)),  # PEFT cannot run its routers.
    **{f"untying-{i}": ("qwen3", LoraConfig(**options)) for i, options in enumerate(TIED)},
    "gpt-oss-experts": ("gpt_oss", LoraConfig(target_parameters=EXPERTS, **ATTENTION)),
    "ranks": ("llama", LoraConfig(use_rslora=True, rank_pattern={"q_proj": 2}, **ATTENTION)),
    "biases": ("llama", LoraConfig(bias="all", **ATTENTION)),
    "pissa": ("llama", LoraConfig(init_lora_weights="pissa", **ATTENTION)),
    "router": ("mixtral", LoraConfig(modules_to_save=["gate"], **ATTENTION)),
}


@SLOW
@pytest.mark.parametrize("case", ADAPTERS)
def test_every_family_and_kind_of_adapter_is_served(case, tmp_path):
    model = save_adapter(tmp_path, *ADAPTERS[case])
    assert_serves_adapter(tmp_path / "adapter", model)


@SLOW
@pytest.mark.parametrize("options", TIED)
def test_an_adapter_that_keeps_the_tie_is_served_tied(options, tmp_path):
    model = save_adapter(tmp_path, "qwen3", LoraConfig(ensure_weight_tying=True, **options))
    assert_serves_adapter(tmp_path / "adapter", model)
    with start_engine(tmp_path / "adapter") as engine:
        assert engine.runner.weight_map.ties


@SLOW
@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [219]}],
)
def test_tokens_that_were_added_for_an_adapter_are_served(family, options, tmp_path):
    model = save_adapter(tmp_path, family, LoraConfig(**ATTENTION, **options), vocab_size=220)
    assert_serves_adapter(tmp_path / "adapter", model)


@SLOW
def test_an_adapter_beside_its_base_or_pickled_is_served(tmp_path):
    model = save_adapter(tmp_path, "mixtral", LoraConfig(**ATTENTION))
    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    model.config.save_pretrained(tmp_path / "pickled")
    assert_serves_adapter(tmp_path / "pickled", model)
    shutil.copytree(tmp_path / "base", tmp_path / "adapter", dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "base")
    assert_serves_adapter(tmp_path / "adapter", from_pretrained(tmp_path / "adapter"))
    with pytest.raises(InvalidRequestError, match="holds an adapter"):
        read_weights(str(tmp_path / "adapter"), tmp_path, {})


@SLOW
@pytest.mark.parametrize("flags", [(), ("--expert-parallel", 2, "--expert-dtype", "bf12")])
def test_a_saved_adapter_has_the_bits_of_a_synced_one(flags, tmp_path):
    tiny_model("mixtral", **sizes_for("bf12")).bfloat16().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = trained(base, LoraConfig(target_parameters=EXPERTS, **ATTENTION))
    model.save_pretrained(tmp_path / "adapter")
    with (
        serve(tmp_path / "adapter", "--dtype", "bfloat16", *flags) as server,
        SamplerClient(server.address) as client,
    ):
        loaded = scores(client)
        client.sync_weights(base)
        assert abs(scores(client) - loaded).max() > 0.1
        client.sync_weights(model)
        np.testing.assert_array_equal(scores(client), loaded)


@SLOW
def test_the_checkpoint_of_a_trl_lora_run_is_served_with_its_unfrozen_routers(tmp_path):
    from tests.trainer_bridge.trl.cases import new_trainer

    save_digit_model(base := tmp_path / "base")
    with serve(base) as server, SamplerClient(server.address) as client:
        model = peft.get_peft_model(from_pretrained(base), LoraConfig(**ATTENTION))
        routers = [w for name, w in model.named_parameters() if name.endswith(".gate.weight")]
        assert [router.requires_grad_() for router in routers]
        saving = {"save_strategy": "steps", "save_steps": 2, "learning_rate": 0.05, "beta": 0.1}
        new_trainer(base, server.address, tmp_path / "run", {"model": model}, **saving).train()
        client.sync_weights(model)
        (expected,) = client.generate(["1 2 3"], n=8, max_new_tokens=5, seed=0)
    with serve(tmp_path / "run/checkpoint-2") as server, SamplerClient(server.address) as client:
        (rollouts,) = client.generate(["1 2 3"], n=8, max_new_tokens=5, seed=0)
    for one, other in zip(rollouts, expected, strict=True):
        assert one.text == other.text
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-5)
    with pytest.raises(StartupError, match=r"name a checkpoint, such as .*checkpoint-2"):
        start_engine(tmp_path / "run")


@SLOW
def test_a_stock_trl_lora_run_on_a_real_model_is_served(tmp_path, monkeypatch):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    monkeypatch.setenv("CI", "1")  # Turns off TRL's telemetry.
    settings = {"use_cpu": True, "bf16": False, "max_steps": 1, "learning_rate": 0.01}
    trainer = SFTTrainer(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        args=SFTConfig(str(tmp_path), report_to="none", **settings),
        train_dataset=Dataset.from_dict({"text": ["Two and two make five."]}),
        peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    model = from_pretrained(tmp_path / "checkpoint-1")
    flags = "--kv-tokens", 1024
    with (
        serve(tmp_path / "checkpoint-1", *flags) as server,
        SamplerClient(server.address) as client,
    ):
        ((rollout,),) = client.generate(["Two and two make"], max_new_tokens=8, temperature=0)
    tokens, count = rollout.prompt_ids + rollout.token_ids, len(rollout.token_ids)
    expected = reference(model, tokens)
    assert rollout.token_ids == expected.logits[-count - 1 : -1].argmax(-1).tolist()
    np.testing.assert_allclose(rollout.logprobs, expected.logprobs[-count:], atol=1e-3)
    model.disable_adapters()
    assert abs(reference(model, tokens).logprobs - expected.logprobs).max() > 0.1


def test_an_adapter_takes_from_its_base_what_it_lacks(tmp_path):
    save_digit_model(tmp_path / "base")
    model = peft.get_peft_model(from_pretrained(tmp_path / "base"), LoraConfig(**ATTENTION))
    model.save_pretrained(tmp_path / "adapter")
    assert Checkpoint(str(tmp_path / "adapter")).folder == tmp_path / "base"


@SLOW
def test_an_adapters_base_is_found_in_the_hubs_cache_at_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = save_adapter(tmp_path, "llama", LoraConfig(**ATTENTION))
    edit_settings(base_model_name_or_path="maker/base", revision="v1")(tmp_path / "adapter")
    for name, revision in ("base", "v1"), ("adapter", "main"):
        (refs := tmp_path / f"models--maker--{name}/refs").mkdir(parents=True)
        (refs / revision).write_text(COMMIT)
        shutil.move(tmp_path / name, refs.parent / "snapshots" / COMMIT)
    assert_serves_adapter("maker/adapter", model)


def edit_adapter(folder, edit):
    tensors = load_file(folder / "adapter_model.safetensors")
    edit(tensors)
    save_file(
        {name: t.clone() for name, t in tensors.items()}, folder / "adapter_model.safetensors"
    )


def edit_settings(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


@SLOW
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: shutil.rmtree(folder / "../base"), "base_model_name_or_path.*no such fol"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "no adapter_model"),
        (lambda folder: edit_adapter(folder, dict.popitem), "missing tensors, such as .*lora_"),
        (lambda folder: save_tiny(folder / "../base", "llama", num_hidden_layers=1), "unknown te"),
        (lambda folder: edit_json(folder / "../base/config.json", num_hidden_layers=3), "missing"),
        (edit_settings(base_model_name_or_path=None), "is empty"),
        (lambda folder: shutil.copy(folder / "adapter_config.json", folder / "../base"), "too"),
        (edit_settings(r=3), "size mismatch"),
        (edit_settings(layer_replication=[[0, 2], [1, 2]]), "missing tensors"),
        (edit_settings(alora_invocation_tokens=[1], task_type="CAUSAL_LM"), "cannot merge"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_named(damage, cause, tmp_path):
    save_adapter(tmp_path, "llama", LoraConfig(**ATTENTION))
    damage(tmp_path / "adapter")
    with pytest.raises(StartupError, match=cause):
        start_engine(tmp_path / "adapter")
