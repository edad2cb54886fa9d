import statistics
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from tests.checks import refused
from tests.processes import run_ranks
from tests.servers import free_port, serve
from tests.tiny import reference
from tests.trainer_bridge.digits import save_digit_model
from tests.trainer_bridge.trl.cases import PROMPTS, dataset, logged
from trainer_bridge import SamplerClient

pytestmark = pytest.mark.filterwarnings("error:sampler and trainer mismatch")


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
        ({"peft_config": LoraConfig(target_modules=["q_proj"], use_dora=True)}, {}),
        ({}, {"mask_truncated_completions": True, "steps_per_generation": 2, "max_steps": 4}),
    ],
    ids=["truncation", "iterations", "accumulation", "lora", "dora", "masked"],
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
    metrics = trainer.evaluate(dataset(PROMPTS[:4]))
    assert logged(trainer, "eval_mismatch/max_gap")[0] < 1e-3 and "eval_loss" in metrics


def other_weights(model):
    return {name: weight.flip(0) for name, weight in model.state_dict().items()}


def gap(trainer):
    trainer.evaluate(dataset(PROMPTS[:4]))
    return logged(trainer, "eval_mismatch/max_gap")[-1]


def test_evaluation_samples_from_the_model_as_it_is_now(make_trainer, address):
    trainer = make_trainer(per_device_eval_batch_size=32)
    assert gap(trainer) < 1e-3
    trainer.model.load_state_dict(other_weights(trainer.model))
    assert gap(trainer) < 1e-3
    trainer.model.lm_head.weight.data *= 3
    assert gap(trainer) < 1e-3
    with SamplerClient(address) as other:
        other.sync_weights(other_weights(trainer.model), version=0)
    assert gap(trainer) < 1e-3


@pytest.mark.parametrize("shared", [False, True], ids=["another client", "the same client"])
def test_a_foreign_sync_between_two_batches_is_undone(make_trainer, address, shared):
    class Intruder(TrainerCallback):
        def on_prediction_step(self, *_, **__):
            (client if shared else other).sync_weights(other_weights(trainer.model), version=0)

    with SamplerClient(address) as client, SamplerClient(address) as other:
        options = {"sampler": client, "callbacks": [Intruder()]}
        trainer = make_trainer(options, per_device_eval_batch_size=16)
        assert gap(trainer) < 1e-3


def test_a_foreign_sync_during_generation_fails_by_name(make_trainer, address):
    class Overtaken(SamplerClient):
        def generate(self, *args, **kwargs):
            other.sync_weights(other_weights(trainer.model), version=0)
            return super().generate(*args, **kwargs)

    with Overtaken(address) as client, SamplerClient(address) as other:
        trainer = make_trainer({"sampler": client})
        with refused("FAILED_PRECONDITION", "another client synced"):
            trainer.train()


@pytest.mark.slow
def test_a_foreign_sync_that_only_one_rank_meets_fails_on_all(folder, address, tmp_path):
    run_ranks(2, "tests.trainer_bridge.trl.overtaken_rank", folder, address, tmp_path, free_port())


def test_an_adapter_that_would_untie_weights_is_refused_before_step_1(make_trainer, tmp_path):
    save_digit_model(folder := tmp_path / "tied", "granitemoe")
    lora = LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    trainer = make_trainer({"model": str(folder), "peft_config": lora})
    with refused("INVALID_ARGUMENT", "ensure_weight_tying"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [("1 " * 2048, "has 2048 tokens.*max-model-len 2048"), (" ", "is empty")],
    ids=["overlong", "empty"],
)
def test_an_unfit_prompt_names_its_row_before_any_step(make_trainer, prompt, cause):
    rows = [*PROMPTS[:13], prompt, "1 " * 2047]
    trainer = make_trainer({"train_dataset": dataset(rows)}, shuffle_dataset=False)
    with pytest.raises(ValueError, match=f"row 13 of the training set {cause}"):
        trainer.train()
    assert trainer.state.global_step == 0
    chats = dataset([[{"role": "user", "content": row}] for row in rows])
    with pytest.raises(ValueError, match=f"row 13 of the evaluation set {cause}"):
        trainer.evaluate(chats)


def test_an_overlong_prompt_of_a_later_evaluation_is_found_before_training(make_trainer):
    options = {"eval_dataset": {"hard": dataset(["1", "1 " * 3000])}}
    trainer = make_trainer(options, eval_strategy="steps", eval_steps=2)
    with pytest.raises(ValueError, match="row 1 of the evaluation set 'hard' has 3000"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_an_overlong_prompt_in_a_stream_names_its_row(make_trainer):
    stream = dataset([*PROMPTS[:3], "1 " * 3000, "2"]).to_iterable_dataset()
    with pytest.raises(ValueError, match="row 3 of the training set has 3000 tokens"):
        make_trainer({"train_dataset": stream}).train()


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
        with pytest.warns(UserWarning, match="mismatch.*Likely causes"):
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
