"""`adapter=`: runs that share a sampler, and sync only their LoRA factors."""

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from tests.checks import refused
from tests.lora import adapted
from tests.processes import run_ranks
from tests.servers import free_port, serve
from tests.tiny import reference
from tests.trainer_bridge.trl.cases import logged, new_trainer
from tests.trainer_bridge.trl.resuming import SMALL, assert_resumes, lora, uneven_reward
from tests.trainer_bridge.trl.test_tools import EPISODES
from tests.trainer_bridge.trl.test_trainer import ClaimsExactness
from tests.trainer_bridge.trl.tools import count, tool_options
from trainer_bridge import SamplerClient

pytestmark = pytest.mark.filterwarnings("error:sampler and trainer mismatch")
ROOM = "--kv-tokens", 8192, "--max-adapters", 2, "--max-adapter-rank", 8, "--adapter-experts"
IDS = [0, 1, 2, 3]


@pytest.fixture(scope="module")
def roomy(folder):
    """Its base stays the checkpoint's."""
    with serve(folder, *ROOM) as server:
        yield server.address


@pytest.fixture
def make(folder, roomy, tmp_path):
    def make(name="first", options=None, **config):
        own = {"adapter": name, "peft_config": lora(), "reward_funcs": uneven_reward}
        return new_trainer(folder, roomy, tmp_path, own | (options or {}), **SMALL | config)

    return make


def test_two_runs_share_a_sampler_and_leave_its_base_alone(make, folder):
    class Interleave(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                second.train()

    second = make("second", {"sleep": True}, max_steps=1, learning_rate=0.02)
    first = make("first", {"callbacks": [Interleave()]}, max_steps=3, beta=0.1, learning_rate=0.02)
    first.train()
    status = first.client.status()
    assert (status.weight_version, status.adapters) == (0, {"first": 3, "second": 1})
    assert max(logged(first, "mismatch/max_gap")) < 1e-3
    assert logged(first, "kl")[0] < 1e-8 < logged(first, "kl")[-1]
    base = AutoModelForCausalLM.from_pretrained(folder)
    scores = first.client.score([IDS] * 3, adapter=["first", "second", None])
    for score, model in zip(scores, (first.model, second.model, base), strict=True):
        assert score.logprobs == pytest.approx(reference(model, IDS).logprobs, abs=1e-4)
    for score in scores[:2]:
        assert score.logprobs != pytest.approx(scores[2].logprobs, abs=1e-2)


def test_every_turn_of_an_episode_uses_the_adapter(make):
    options = tool_options(tools=[count], peft_config=lora(init_lora_weights=False))
    trainer = make("first", options, **EPISODES, max_steps=1)
    trainer.train()
    assert logged(trainer, "tools/call_frequency")[0] > 0
    assert logged(trainer, "mismatch/max_gap")[0] < 1e-3


def test_a_run_resumes(folder, roomy, tmp_path):
    def options():
        return {"adapter": "first", "peft_config": lora()}

    assert_resumes(folder, roomy, tmp_path, 1, options)


@pytest.mark.slow
def test_two_ranks_train_and_resume_one_adapter(folder, roomy, tmp_path):
    run_ranks(2, "tests.trainer_bridge.trl.resuming", folder, roomy, tmp_path, free_port(), "first")
    with SamplerClient(roomy) as client:
        assert (client.status().weight_version, client.status().adapters["first"]) == (0, 7)


def test_a_foreign_sync_of_the_same_name_during_generation_fails_by_name(make, roomy, folder):
    class Overtaken(SamplerClient):
        def generate(self, *args, **kwargs):
            foreign = adapted(AutoModelForCausalLM.from_pretrained(folder))
            other.sync_adapter("first", foreign, version=0)
            return super().generate(*args, **kwargs)

    with (
        Overtaken(roomy) as client,
        SamplerClient(roomy) as other,
        refused("FAILED_PRECONDITION", "another client has synced the adapter 'first'"),
    ):
        make("first", {"sampler": client}).train()


def test_what_cannot_be_served_is_refused_before_step_1(make, address):
    with pytest.raises(ValueError, match="needs a PEFT model"):
        make("first", {"peft_config": None})
    with pytest.raises(ValueError, match="started with --max-adapters"):
        make("first", {"sampler": address})
    trainer = make("first", {"peft_config": lora(use_dora=True, target_parameters=None)})
    with refused("INVALID_ARGUMENT", "use_dora.* use sync_weights"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_exact_mode_takes_the_same_step(make, roomy):
    config = {"max_steps": 1, "per_device_train_batch_size": 4, "max_completion_length": 2}
    trainers = []
    with ClaimsExactness(roomy) as client:
        for exact in False, True:
            torch.manual_seed(0)
            options = {"sampler": client, "exact": exact}
            options |= {"peft_config": lora(init_lora_weights=False)}
            trainers.append(make("first", options, beta=0.1, **config))
            trainers[-1].train()
    plain, exact = trainers
    for name in "grad_norm", "kl":
        assert 0 < logged(exact, name)[0] == pytest.approx(logged(plain, name)[0], rel=1e-3)
    assert logged(exact, "mismatch/max_gap")[0] < 1e-3


@pytest.mark.gpu
def test_exact_mode_leaves_no_gap_on_a_gpu(make, folder):
    with serve(folder, *ROOM, "--device", "cuda", "--dtype", "bfloat16") as server:
        options = {"sampler": server.address, "exact": True, "sleep": True}
        trainer = make("first", options, use_cpu=False, bf16=True, max_steps=3, beta=0.1)
        trainer.train()
    assert logged(trainer, "mismatch/max_gap") == [0, 0, 0]
    assert logged(trainer, "kl")[0] == 0 < logged(trainer, "kl")[-1]
