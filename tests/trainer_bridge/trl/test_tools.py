"""TRL's tools, environments and stop strings."""

from itertools import groupby

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.processes import run_ranks
from tests.servers import free_port, serve
from tests.trainer_bridge.trl.cases import logged
from tests.trainer_bridge.trl.test_trainer import ClaimsExactness, RotatedRouters
from tests.trainer_bridge.trl.tools import count, tool_options

pytestmark = pytest.mark.filterwarnings(
    "error:sampler and trainer mismatch", "ignore:You are using 'environment_factory'"
)
EPISODES = {"max_completion_length": 40, "per_device_train_batch_size": 16}


def recording_batches(trainer):
    """What the loss is given, once the trainer has run."""
    batches, compute_loss = [], trainer._compute_loss

    def record(model, inputs):
        batches.append(inputs)
        return compute_loss(model, inputs)

    trainer._compute_loss = record
    return batches


def turns(rollout):
    return sum(drawn for drawn, _ in groupby(rollout.generated))


def assert_rows_are_their_rollouts(batch):
    for row, rollout in enumerate(batch["rollouts"]):
        end = len(rollout.token_ids)
        assert batch["completion_ids"][row, :end].tolist() == rollout.token_ids
        assert batch["tool_mask"][row, :end].tolist() == rollout.generated.tolist()
        assert not (batch["tool_mask"] * batch["completion_mask"])[row, end:].any()


def gradient_norm(model, batch):
    """Of the policy gradient on the model's own tokens, by transformers alone."""
    for rollout, advantage in zip(batch["rollouts"], batch["advantages"], strict=True):
        ids = torch.tensor(rollout.prompt_ids + rollout.token_ids)
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        (advantage * logprobs[-len(rollout.token_ids) :][rollout.generated].sum()).backward()
    tokens = sum(rollout.generated.sum() for rollout in batch["rollouts"])
    return float(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]) / tokens)


def test_a_tool_trains_every_turn_and_none_of_its_own_tokens(make_trainer, folder):
    options = tool_options(tools=[count], sleep=True)
    trainer = make_trainer(options, **EPISODES, router_aux_loss_coef=0.0)
    batches = recording_batches(trainer)
    trainer.train()
    assert min(logged(trainer, "tools/call_frequency")) > 0.3
    assert not any(logged(trainer, "tools/failure_frequency"))
    assert max(logged(trainer, "mismatch/max_gap")) < 1e-3
    assert max(logged(trainer, "sampling/sampling_logp_difference/max")) < 1e-3
    assert max(turns(rollout) for batch in batches for rollout in batch["rollouts"]) > 2
    for batch in batches:
        assert_rows_are_their_rollouts(batch)
    expected = gradient_norm(AutoModelForCausalLM.from_pretrained(folder), batches[0])
    assert logged(trainer, "grad_norm")[0] == pytest.approx(expected, rel=1e-3) and expected > 0


class Counter:
    """Each instance answers with a digit of its own, so that mixing up two rows would show."""

    made = 0

    def __init__(self):
        Counter.made += 1
        self._digit = Counter.made % 3

    def reset(self, **_):
        self._calls = 0
        return " 2"

    def count(self, up_to: int) -> str:
        """Counts.

        Args:
            up_to: The last number.
        """
        self._calls += 1
        return f"{self._digit} " * (1 + 40 * (self._digit == 0))

    def get_reward(self):
        return float(self._calls)


def test_an_environment_trains_with_truncation_a_reference_and_a_resume(make_trainer, tmp_path):
    config = EPISODES | {"top_k": 5, "beta": 0.1, "num_iterations": 2, "max_steps": 2}
    config |= {"save_strategy": "steps", "save_steps": 1}
    trainer, resumed = (
        make_trainer(tool_options(environment_factory=Counter, reward_funcs=[]), **config)
        for _ in range(2)
    )
    batches = recording_batches(trainer)
    trainer.train()
    assert logged(trainer, "rewards/Counter/mean")[0] > 0.3
    assert max(logged(trainer, "mismatch/max_gap")) < 1e-3
    assert logged(trainer, "kl")[0] < 1e-8 < logged(trainer, "kl")[-1]
    assert max(map(turns, batches[0]["rollouts"])) > 1
    assert_rows_are_their_rollouts(batches[0])
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert logged(resumed, "grad_norm") == pytest.approx(logged(trainer, "grad_norm"))


def test_replay_forces_the_samplers_experts_in_every_turn(make_trainer, address):
    with RotatedRouters(address) as client:
        options = tool_options(tools=[count], sampler=client)
        trainer = make_trainer(options, **EPISODES, max_steps=1)
        used = []
        experts = trainer.model.model.layers[0].mlp.experts
        experts.register_forward_pre_hook(lambda _, inputs: used.append(inputs[1].sort().values))
        with pytest.warns(UserWarning, match="mismatch"):
            trainer.train()
    assert max(map(turns, trainer._rollouts)) > 1
    for rollout, row in zip(trainer._rollouts, used[0].view(16, -1, 2), strict=True):
        routed = len(rollout.prompt_ids) + rollout.generated.nonzero()[0][-1]
        assert row[:routed].equal(torch.tensor(rollout.routes[:routed, 0]).long().sort().values)


@pytest.mark.parametrize("key", ["stop", "stop_strings"])
def test_a_stop_string_ends_any_turn(make_trainer, key):
    stops = {"generation_kwargs": {key: "1" if key == "stop" else ["1"]}}
    trainer = make_trainer(tool_options(tools=[count]), **EPISODES, **stops, max_steps=1)
    trainer.train()
    endings = set()
    for rollout in trainer._rollouts:
        pairs = groupby(zip(rollout.generated, rollout.token_ids, strict=True), lambda p: p[0])
        for index, (drawn, run) in enumerate(pairs):
            *body, last = [token for _, token in run]
            assert not (drawn and 1 in body)
            endings.add((min(index, 2), last))
    assert {(0, 1), (2, 1)} <= endings


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"generation_kwargs": {"stop": "1", "seed": 1}}, r"support generation_kwargs\['seed'\]$"),
        ({"generation_kwargs": {"stop": "1"}, "mask_truncated_completions": True}, "stop strings"),
        ({"generation_kwargs": {"stop": 5}}, r"\['stop'\] must be non-empty strings, not 5"),
        ({"generation_kwargs": {"stop_strings": ["1", ""]}}, "must be non-empty strings"),
        ({"max_completion_length": None}, "tools with max_completion_length=None"),
    ],
)
def test_what_trl_would_get_wrong_is_refused_by_name(make_trainer, config, cause):
    with pytest.raises(ValueError, match=cause):
        make_trainer(tool_options(tools=[count]), **config)


@pytest.mark.slow
def test_an_episode_ends_where_the_samplers_context_does(make_trainer, folder):
    with serve(folder, "--kv-tokens", 8192, "--max-model-len", 14) as server:
        trainer = make_trainer(tool_options(tools=[count], sampler=server.address), **EPISODES)
        batches = recording_batches(trainer)
        trainer.train()
    assert max(logged(trainer, "sampling/sampling_logp_difference/max")) < 1e-3
    assert batches[0]["completion_ids"].shape[1] > 14
    assert_rows_are_their_rollouts(batches[0])


@pytest.mark.slow
def test_two_ranks_may_take_different_numbers_of_turns(folder, address, tmp_path):
    run_ranks(2, "tests.trainer_bridge.trl.tools", folder, address, tmp_path, free_port())


@pytest.mark.slow
def test_exact_mode_takes_the_same_step_on_episodes(interpreter, make_trainer, address):
    config = {"max_steps": 1, "per_device_train_batch_size": 4, "num_generations": 4}
    config |= {"max_completion_length": 20, "gradient_checkpointing": False, "temperature": 5}
    norms = []
    with ClaimsExactness(address) as client:
        for exact in False, True:
            options = tool_options(tools=[count], sampler=client, exact=exact)
            trainer = make_trainer(options, **config)
            trainer.train()
            norms += logged(trainer, "grad_norm")
    assert max(map(turns, trainer._rollouts)) > 1 and logged(trainer, "mismatch/max_gap")[0] < 1e-3
    assert norms[1] == pytest.approx(norms[0], rel=1e-3) and norms[0] > 0


@pytest.mark.gpu
def test_exact_mode_leaves_no_gap_in_any_turn_on_a_gpu(make_trainer, folder):
    with serve(folder, "--device", "cuda", "--dtype", "bfloat16", "--kv-tokens", 8192) as server:
        options = tool_options(tools=[count], sampler=server.address, exact=True)
        trainer = make_trainer(options, **EPISODES, use_cpu=False, bf16=True)
        trainer.train()
    assert max(map(turns, trainer._rollouts)) > 1
    assert logged(trainer, "mismatch/max_gap") == [0, 0]
