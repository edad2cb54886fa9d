import json
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

from examples import async_grpo, grpo, run
from examples.learner import Learner
from tests.checks import refused
from tests.processes import start_python
from tests.servers import free_port, serve
from tests.tiny import reference
from tests.trainer_bridge.digits import save_digit_model
from tests.trainer_bridge.rollouts import make_rollout
from trainer_bridge import SamplerClient

pytestmark = pytest.mark.filterwarnings("error:sampler and trainer mismatch")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    save_digit_model(folder)
    rows = [f"{a} {b},{b}" for a in range(2) for b in range(5)]
    (folder / "problems.csv").write_text("\n".join(["question,answer", *rows]))
    return folder


@pytest.fixture(scope="module")
def address(folder):
    if torch.cuda.is_available():
        pytest.skip("compares float32 runs on a CPU")
    with serve(folder, "--kv-tokens", 8192) as server:
        yield server.address


def flags(folder, out, *more):
    data = ["--model", folder, "--data", folder / "problems.csv", "--out", out]
    sizes = ["--steps", 4, "--prompts", 4, "--samples", 6, "--max-new-tokens", 4]
    return [str(flag) for flag in [*data, *sizes, "--learning-rate", 1e-3, *more]]


def column(out, name):
    return [json.loads(line)[name] for line in (out / "metrics.jsonl").open()]


def assert_same_run(out, expected):
    assert column(out, "step") == [1, 2, 3, 4]
    for name in ("reward", "length", "gradient_norm"):
        assert column(out, name) == pytest.approx(column(expected, name), rel=1e-3)


@pytest.fixture(scope="module")
def straight(folder, address, tmp_path_factory):
    out = tmp_path_factory.mktemp("straight")
    grpo.main(flags(folder, out, "--sampler", address))
    assert min(column(out, "gradient_norm")) > 0
    assert max(column(out, "kl")) < 1e-9
    return out


def test_a_resumed_run_equals_an_unbroken_one(folder, address, straight, tmp_path):
    arguments = flags(folder, tmp_path, "--sampler", address, "--micro-batch", 5, "--sleep")
    grpo.main([*arguments, "--steps", "2"])
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3}\n{"st')
    with pytest.raises(SystemExit, match="pass --resume"):
        grpo.main(arguments)
    with pytest.raises(ValueError, match="another model or --lora-rank"):
        grpo.main([*arguments, "--resume", "--lora-rank", "2"])
    grpo.main([*arguments, "--resume"])
    assert_same_run(tmp_path, straight)
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_resumed_lora_run_equals_an_unbroken_one(folder, address, tmp_path):
    for out, pieces in ("whole", [[]]), ("resumed", [["--steps", 1], ["--resume"]]):
        for piece in pieces:
            more = "--sampler", address, "--lora-rank", 2, "--steps", 2, "--save-every", 9, *piece
            grpo.main(flags(folder, tmp_path / out, *more))
    whole, resumed = (torch.load(tmp_path / out / "checkpoint.pt") for out in ("whole", "resumed"))
    torch.testing.assert_close(resumed["weights"], whole["weights"], rtol=0, atol=0)


def test_chats_with_latex_answers_train_like_the_same_problems_in_a_csv(
    folder, address, straight, tmp_path, monkeypatch
):
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{a} {b}{run.INSTRUCTION}"}],
            "reward_model": {"ground_truth": rf"\frac{{{2 * b}}}{{2}}"},
        }
        for a in range(2)
        for b in range(5)
    ]
    (data := tmp_path / "verl.json").write_text(json.dumps(rows))
    arguments = flags(folder, tmp_path, "--sampler", address, "--data", data, "--steps", 1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="math-verify is not"):
        patch.setitem(sys.modules, "math_verify", None)
        async_grpo.main(arguments)
    async_grpo.main(arguments)
    for name in ("reward", "gradient_norm"):
        assert column(tmp_path, name) == pytest.approx(column(straight, name)[:1], rel=1e-3)


def test_a_mismatch_is_warned_of_once(folder, address, tmp_path, monkeypatch):
    def load_patched(args, load=run.load_model):
        model = load(args)
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits / 2)
        return model

    monkeypatch.setattr(run, "load_model", load_patched)
    with pytest.warns(UserWarning, match="mismatch.*Likely causes") as caught:
        grpo.main(flags(folder, tmp_path, "--sampler", address, "--steps", 2))
    assert sum("mismatch" in str(warning.message) for warning in caught) == 1


def test_another_clients_sync_ends_the_run(folder, address, tmp_path):
    args = run.options("").parse_args(flags(folder, tmp_path, "--sampler", address))
    with run.start(args) as started, SamplerClient(address) as other:
        other.sync_weights(started.learner.model, version=0)
        with refused("FAILED_PRECONDITION", "sync"):
            started.generate(0)
        with pytest.raises(RuntimeError, match="another client synced"):
            started.sync()


def test_an_overlong_problem_is_named_before_the_first_step(folder, address, tmp_path):
    (data := tmp_path / "long.csv").write_text(f"question,answer\n1 2,2\n{'1 ' * 3000},1\n")
    with pytest.raises(SystemExit, match=r"problem 2 has 30\d\d tokens"):
        grpo.main(flags(folder, tmp_path, "--sampler", address, "--data", data))


def test_the_checkpoint_holds_the_weights_that_the_sampler_serves(folder, address, tmp_path):
    grpo.main(flags(folder, tmp_path, "--sampler", address, "--steps", 1))
    model, ids = save_digit_model(tmp_path / "model"), [0, 1, 2, 3]
    before = reference(model, ids).logprobs
    model.load_state_dict(torch.load(tmp_path / "checkpoint.pt")["weights"])
    with SamplerClient(address) as client:
        (score,) = client.score([ids])
    assert score.logprobs == pytest.approx(reference(model, ids).logprobs, abs=1e-4)
    assert score.logprobs != pytest.approx(before, abs=1e-2)


def test_two_processes_with_their_own_sampler_equal_one(folder, straight, tmp_path):
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu"]
    options = ["--num_processes", "2", "--main_process_port", free_port(), "-m", "examples.grpo"]
    command = [*launch, *options, *flags(folder, tmp_path, "--prompts", 2)]
    with start_python(*command, env={"ACCELERATE_USE_CPU": "1"}) as launcher:
        try:
            assert launcher.wait(180) == 0
        finally:
            launcher.terminate()  # Not killed, so that it ends its ranks.
    assert_same_run(tmp_path, straight)


def test_asynchronous_lora_training_lags_by_at_most_the_given_steps(folder, address, tmp_path):
    async_grpo.main(flags(folder, tmp_path, "--sampler", address, "--ahead", 2, "--lora-rank", 2))
    staleness = column(tmp_path, "staleness")
    assert staleness[0] == 0 and 0 < max(staleness) <= 2
    assert max(column(tmp_path, "kl")) > 1e-9
    with SamplerClient(address) as client:
        assert client.status().weight_version == 4


@pytest.mark.slow
def test_runs_with_adapters_share_a_sampler_and_equal_a_merged_run(folder, address, tmp_path):
    lora = "--lora-rank", 2, "--learning-rate", 0.01
    with pytest.raises(SystemExit, match="--adapter needs a name, and --lora-rank"):
        grpo.main(flags(folder, tmp_path, "--adapter", "a"))
    with pytest.raises(SystemExit, match="a sampler started with --max-adapters"):
        grpo.main(flags(folder, tmp_path, "--sampler", address, *lora, "--adapter", "a"))
    grpo.main(flags(folder, tmp_path / "merged", "--sampler", address, *lora))
    with (
        serve(folder, "--kv-tokens", 8192, "--max-adapters", 2) as server,
        SamplerClient(server.address) as client,
    ):
        shared = "--sampler", server.address, *lora, "--adapter"
        grpo.main(flags(folder, tmp_path / "a", *shared, "a", "--steps", 2))
        async_grpo.main(flags(folder, tmp_path / "b", *shared, "b", "--steps", 3))
        grpo.main(flags(folder, tmp_path / "a", *shared, "a", "--resume", "--sleep"))
        status = client.status()
    assert (status.weight_version, status.adapters) == (0, {"a": 4, "b": 3})
    assert_same_run(tmp_path / "a", tmp_path / "merged")
    assert 0 < max(column(tmp_path / "b", "staleness")) <= 1


@pytest.mark.slow
def test_a_run_with_an_adapter_starts_a_sampler_with_room_for_it(folder, tmp_path):
    grpo.main(flags(folder, tmp_path, "--lora-rank", 40, "--adapter", "wide", "--steps", 2))
    assert max(column(tmp_path, "kl")) < 1e-9 < min(column(tmp_path, "gradient_norm"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "more",
    [[], ["--lora-rank", 2], ["--lora-rank", 2, "--adapter", "a"]],
    ids=["full", "lora", "adapter"],
)
def test_taking_turns_on_one_gpu_leaves_no_mismatch(folder, tmp_path, more):
    sampler = "--dtype bfloat16 --kv-tokens 8192 --max-step-tokens 256 --max-running 32"
    grpo.main(flags(folder, tmp_path, "--sleep", "--sampler-flags", sampler, *more))
    assert column(tmp_path, "max_gap") == [0, 0, 0, 0]
    assert max(column(tmp_path, "gradient_norm")) > 0


@pytest.mark.parametrize("reason", ["abort", "error"])
def test_rollouts_that_were_cut_short_are_not_trained_on(reason):
    learner = Learner(torch.nn.Linear(2, 1), Accelerator(), learning_rate=0.5, micro_batch=1)
    with pytest.raises(RuntimeError, match=f"ended with {reason}"):
        learner.step([[make_rollout(2, 2), make_rollout(2, 1, finish_reason=reason)]], [[1, 0]])


def test_version_1_checkpoints_stay_readable_and_newer_ones_are_refused(tmp_path):
    model = torch.nn.Linear(2, 1, bias=False)
    learner = Learner(model, Accelerator(), learning_rate=0.5, micro_batch=1)
    learner.load(Path(__file__).parent / "fixtures" / "checkpoint-v1.pt")
    assert (learner.steps, model.weight.tolist()) == (7, [[1, 2]])
    torch.save({"version": 2}, tmp_path / "new.pt")
    with pytest.raises(ValueError, match="checkpoint version 2"):
        learner.load(tmp_path / "new.pt")
