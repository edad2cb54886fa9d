import copy
import shutil

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from tests.processes import run_ranks
from tests.servers import free_port, serve
from tests.tiny import MOE_FAMILIES, reference
from tests.trainer_bridge.digits import save_digit_model
from tests.trainer_bridge.trl.cases import PROMPTS, dataset
from tests.trainer_bridge.trl.resuming import SMALL, assert_resumes, lora, uneven_reward, weights

pytestmark = pytest.mark.filterwarnings("error:this run will differ")
MOVING_REFERENCE = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2}


def test_a_run_resumes_in_a_later_epoch_between_two_uses_of_its_rollouts(folder, address, tmp_path):
    assert_resumes(folder, address, tmp_path, 5, max_steps=7, num_iterations=2, **MOVING_REFERENCE)


def test_adapters_resume_with_their_reference_and_unfrozen_routers(folder, address, tmp_path):
    def options():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(folder)
        model = get_peft_model(model, lora(init_lora_weights=False, target_parameters=None))
        model.get_decoder().layers[0].mlp.gate.requires_grad_()
        return {"model": model}

    assert_resumes(folder, address, tmp_path, 1, options, beta=0.1)


@pytest.fixture(scope="module", params=MOE_FAMILIES)
def family(request, tmp_path_factory):
    save_digit_model(folder := tmp_path_factory.mktemp("family"), request.param)
    with serve(folder, "--kv-tokens", 8192) as server:
        yield folder, server.address


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0.0, 0.1])
@pytest.mark.parametrize("adapted", [False, True], ids=["full", "lora"])
def test_every_family_resumes(family, tmp_path, adapted, beta):
    def options():
        # For Qwen3.5, AutoTokenizer would add a pad token that the tiny vocabulary lacks.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(family[0])
        return {"processing_class": tokenizer, "peft_config": lora() if adapted else None}

    assert_resumes(*family, tmp_path, 3, options, max_steps=5, beta=beta, router_aux_loss_coef=0.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({"eval_dataset": dataset(PROMPTS[:2])}, {"eval_strategy": "epoch"}),
        ({"eval_dataset": dataset(PROMPTS[:2])}, {"eval_strategy": "steps", "eval_steps": 1}),
        ({"train_dataset": dataset().to_iterable_dataset()}, {}),
        ({"train_dataset": dataset()}, {"steps_per_generation": 3}),
        (
            {"train_dataset": dataset()},
            {"steps_per_generation": 1, "gradient_accumulation_steps": 2},
        ),
        ({"peft_config": lora(use_dora=True, target_parameters=None)}, {"beta": 0.1}),
        ({"peft_config": lora(modules_to_save=["lm_head"])}, {}),
        ({}, {"model_init_kwargs": {"dtype": "bfloat16"}, "cast_lm_head_to_fp32": True}),
    ],
    ids=["epochs", "steps", "stream", "halfway", "accumulation", "dora", "head", "mixed dtypes"],
)
def test_runs_resume_under_trls_options(folder, address, tmp_path, options, config):
    assert_resumes(
        folder, address, tmp_path, 2, lambda: copy.deepcopy(options), max_steps=5, **config
    )


@pytest.mark.slow
def test_two_ranks_resume(folder, address, tmp_path):
    run_ranks(2, "tests.trainer_bridge.trl.resuming", folder, address, tmp_path, free_port())


@pytest.mark.parametrize("adapted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_best_model_is_restored_and_served(make_trainer, adapted):
    class FirstIsBest(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, model, **_):
            metrics["eval_loss"] = state.global_step
            seen.append(weights(model))

    seen = []
    options = {"eval_dataset": dataset(PROMPTS[:2]), "callbacks": [FirstIsBest()]}
    options |= {"reward_funcs": uneven_reward, "peft_config": lora() if adapted else None}
    config = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    trainer = make_trainer(options, load_best_model_at_end=True, **SMALL | config)
    trainer.train()
    assert any(not seen[0][name].equal(seen[1][name]) for name in seen[0] if "experts" in name)
    torch.testing.assert_close(weights(trainer.model), seen[0], rtol=0, atol=0)
    (score,) = trainer.client.score([[0, 1, 2, 3]])
    assert score.logprobs == pytest.approx(
        reference(trainer.model, [0, 1, 2, 3]).logprobs, abs=1e-4
    )


def test_what_a_checkpoint_lacks_is_named(make_trainer, tmp_path):
    config = SMALL | MOVING_REFERENCE | {"num_iterations": 2}
    make_trainer(max_steps=1, save_strategy="steps", **config).train()
    checkpoint = shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "as saved by 0.1.0")
    for name in "batches_0.pt", "reference_model.pt":
        (checkpoint / name).unlink()
    with pytest.warns(UserWarning, match="no rollouts"), pytest.warns(match="reference_model.pt"):
        make_trainer(**config).train(str(checkpoint))

    tensors = load_file(checkpoint / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, checkpoint / "model.safetensors")
    with pytest.raises(ValueError, match=r"it lacks model\.norm\.weight"):
        make_trainer(**config).train(str(checkpoint))
