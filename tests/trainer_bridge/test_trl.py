import statistics
from dataclasses import replace

import pytest
import torch

pytest.importorskip("trl")

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from tests.servers import serve
from tests.tiny import reference
from tests.trainer_bridge.digits import save_digit_model
from trainer_bridge import SamplerClient
from trainer_bridge.trl import SamplerGRPOTrainer

PROMPTS = [
    " ".join(str((last + i) % 5) for i in range(-n, 1)) for n in range(3) for last in range(5)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    save_digit_model(folder)
    return folder


@pytest.fixture(scope="module")
def address(folder):
    with serve(folder, "--kv-tokens", 8192) as server:
        yield server.address


def repeats_the_last_digit(prompts, completions, **_):
    return [float(c[:1] == p[-1]) for p, c in zip(prompts, completions, strict=True)]


@pytest.fixture
def make_trainer(folder, address, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "1")  # Turns off TRL's telemetry.

    def make(options=None, **config):
        defaults = {
            "use_cpu": True,
            "bf16": False,
            "max_steps": 2,
            "learning_rate": 2e-3,
            "lr_scheduler_type": "constant",
            "per_device_train_batch_size": 40,
            "num_generations": 8,
            "max_completion_length": 3,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        return SamplerGRPOTrainer(
            reward_funcs=repeats_the_last_digit,
            args=GRPOConfig(str(tmp_path), **defaults | config),
            train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
            **{"model": str(folder), "sampler": address} | (options or {}),
        )

    return make


def logged(trainer, name):
    values = [row[name] for row in trainer.state.log_history if name in row]
    assert values
    return values


def test_reward_rises_and_the_sampler_ends_with_the_final_weights(make_trainer):
    trainer = make_trainer(max_steps=30, per_device_train_batch_size=120)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert rewards[0] < 0.35 and statistics.mean(rewards[-3:]) > 0.6
    assert max(logged(trainer, "mismatch/max_gap")) < 1e-3
    (score,) = trainer.client.score([[0, 1, 2, 3]])
    assert score.logprobs == pytest.approx(
        reference(trainer.model, [0, 1, 2, 3]).logprobs, abs=1e-4
    )


@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({"sleep": True}, {"temperature": 0.7, "top_p": 0.8, "router_aux_loss_coef": 0.01}),
        ({}, {"num_iterations": 2, "max_steps": 4, "beta": 0.1, "top_k": 3}),
        ({}, {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 6, "beta": 0.1}),
        ({"peft_config": LoraConfig(target_modules=["q_proj"])}, {"beta": 0.1, "temperature": 2}),
        ({}, {"mask_truncated_completions": True, "steps_per_generation": 2, "max_steps": 4}),
    ],
    ids=["truncation", "iterations", "accumulation", "lora", "masked"],
)
def test_the_importance_ratio_is_one_under_trls_options(make_trainer, options, config):
    trainer = make_trainer(options, **config)
    trainer.train()
    assert max(logged(trainer, "sampling/sampling_logp_difference/max")) < 1e-3
    assert logged(trainer, "sampling/importance_sampling_ratio/mean")[-1] == pytest.approx(1, 1e-3)
    assert max(logged(trainer, "mismatch/kl")) < 1e-8
    assert 0 < logged(trainer, "entropy")[0] < 2
    if "beta" in config:
        assert logged(trainer, "kl")[0] < 1e-8 < logged(trainer, "kl")[-1]


def test_evaluation_uses_the_sampler_too(make_trainer):
    trainer = make_trainer(per_device_eval_batch_size=16)
    metrics = trainer.evaluate(Dataset.from_dict({"prompt": PROMPTS[:4]}))
    assert logged(trainer, "eval_mismatch/max_gap")[0] < 1e-3 and "eval_loss" in metrics


def test_llama_4_trains_without_the_fused_head_or_a_balancing_loss(make_trainer, tmp_path):
    save_digit_model(folder := tmp_path / "llama4", "llama4_text")
    with serve(folder, "--kv-tokens", 8192) as server:
        options = {"model": str(folder), "sampler": server.address}
        with pytest.raises(ValueError, match="set router_aux_loss_coef=0"):
            make_trainer(options).train()
        trainer = make_trainer(options, router_aux_loss_coef=0.0)
        trainer.train()
    assert max(logged(trainer, "mismatch/max_gap")) < 1e-3 < logged(trainer, "grad_norm")[0]


class RotatedRouters(SamplerClient):
    """Gives the sampler routers that choose other experts than the trainer's."""

    def sync_weights(self, source, **options):
        weights = source.state_dict().items()
        rotated = {n: w.roll(1, 0) if n.endswith("gate.weight") else w for n, w in weights}
        return super().sync_weights(rotated, **options)


@pytest.mark.parametrize("replay", [True, False])
def test_replay_trains_the_samplers_experts_and_gaps_are_corrected(make_trainer, address, replay):
    with RotatedRouters(address) as client:
        trainer = make_trainer({"sampler": client, "replay": replay}, max_steps=1)
        used = []
        experts = trainer.model.model.layers[0].mlp.experts
        experts.register_forward_pre_hook(lambda _, inputs: used.append(inputs[1].sort().values))
        trainer.train()
    # The forward pass and its recomputation, at the first row's first token.
    assert len(used) == 2 and used[0].equal(used[1])
    assert (used[0][0].tolist() == sorted(trainer._rollouts[0].routes[0, 0])) == replay
    assert logged(trainer, "mismatch/routes_differing")[0] > 0.9
    assert logged(trainer, "sampling/importance_sampling_ratio/min")[0] < 0.9


class ClaimsExactness(SamplerClient):
    """Lets exact mode run in Triton's interpreter, against a sampler that is only close."""

    def status(self, **options):
        return replace(super().status(**options), bit_exact=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_exact_mode_takes_the_same_step_and_is_undone(make_trainer, address):
    config = {"max_steps": 1, "per_device_train_batch_size": 4, "num_generations": 4}
    config |= {"max_completion_length": 2, "gradient_checkpointing": False}
    with ClaimsExactness(address) as client:
        plain, exact = (make_trainer({"sampler": client, "exact": e}, **config) for e in (0, 1))
        for trainer in (plain, exact):
            trainer.reward_funcs = [lambda **_: [0.0, 1.0, 0.0, 0.5]]
            torch.manual_seed(0)
            trainer.train()
    for name in ("grad_norm", "entropy"):
        assert logged(exact, name) == pytest.approx(logged(plain, name), rel=1e-3)
    assert logged(exact, "grad_norm")[0] > 0 and logged(exact, "mismatch/max_gap")[0] < 1e-3
    assert exact.model.generate(torch.tensor([[1, 2]]), max_new_tokens=1).shape == (1, 3)
    with pytest.raises(ValueError, match="needs a bit-exact sampler"):
        make_trainer({"exact": True}).train()


@pytest.mark.gpu
@pytest.mark.parametrize("expert_dtype", ["auto", "fp8"])
def test_exact_mode_leaves_no_gap_on_a_gpu(make_trainer, folder, expert_dtype):
    flags = ("--device", "cuda", "--dtype", "bfloat16", "--expert-dtype", expert_dtype)
    with serve(folder, *flags, "--kv-tokens", 8192) as server:
        options = {"sampler": server.address, "exact": True, "sleep": True}
        trainer = make_trainer(options, use_cpu=False, bf16=True, max_steps=3, beta=0.1)
        trainer.train()
    assert logged(trainer, "mismatch/max_gap") == [0, 0, 0]
    assert logged(trainer, "kl")[0] == 0 < logged(trainer, "kl")[-1]


def test_settings_that_the_sampler_would_ignore_are_refused_by_name(make_trainer):
    with pytest.raises(ValueError, match="does not support min_p, repetition_penalty"):
        make_trainer(min_p=0.1, repetition_penalty=1.2)
    with pytest.raises(ValueError, match="set use_vllm=False"):
        make_trainer(use_vllm=True)
