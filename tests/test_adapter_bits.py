"""An adapter has the same bits in any batch and slot, and in an exact trainer.

The trainer holds one adapter, in no more room than it needs, and runs the base without any. So its
gap of 0 also shows that the sampler's room changes no bit.
"""

from copy import deepcopy
from dataclasses import dataclass

import pytest
import torch

from tests.checks import assert_same_bits
from tests.engines import random_tokens
from tests.lora import adapted
from tests.parallel.cases import flat
from tests.servers import serve
from tests.tiny import sizes_for, tiny_model, with_rounded_experts
from tests.trainer_bridge.exact.cases import differentiate, exact, stock
from trainer_bridge import SamplerClient, collate, make_exact

RANKS = "--expert-parallel", 2, "--rank-timeout", 300, "--attention-parallel"


@dataclass(frozen=True)
class Machine:
    device: str
    dtype: str
    lengths: tuple[int, ...]
    """Of the prompts that each policy gets."""
    samples: int
    new_tokens: int
    step_tokens: int
    """Few enough to cut the mixed batch's prompts into chunks."""

    @property
    def flags(self):
        return (
            "--device", self.device, "--dtype", self.dtype, "--max-step-tokens", self.step_tokens,
            "--moe-backend", "triton", "--attention-backend", "triton", "--kv-tokens", 16384,
            "--draft-tokens", 2, "--max-running", 32,
            "--max-adapters", 3, "--max-adapter-rank", 80, "--adapter-experts",
        )  # fmt: skip

    def generate(self, client, *names):
        """Each policy's rollouts. In the batch, the policies take turns."""
        lengths = [length for length in self.lengths for _ in names]
        groups = client.generate(
            [random_tokens(length) for length in lengths], adapter=[*names] * len(self.lengths),
            seed=lengths, n=self.samples, max_new_tokens=self.new_tokens,
            ignore_eos=True, routes=True,
        )  # fmt: skip
        return {name: flat(groups[index :: len(names)]) for index, name in enumerate(names)}


INTERPRETER = Machine("cpu", "float16", (5,), 1, 3, 12)
GPU = Machine("cuda", "bfloat16", (1, 70, 200), 3, 40, 64)


def check(folder, machine, base, *flags):
    base.save_pretrained(folder)
    models = {
        "few": adapted(base, 1, target_modules=["o_proj", "v_proj", "kv_b_proj", "in_proj_a"]),
        # The kernels take 32 ranks in one step.
        "all": adapted(base, 2, experts=True, r=36, rank_pattern={"o_proj": 3}),
    }
    with serve(folder, *machine.flags, *flags) as server, SamplerClient(server.address) as client:
        rollouts = mixed_and_alone(client, machine, models)
        check_trainer(client, machine, models, rollouts)


def mixed_and_alone(client, machine, models):
    client.sync_adapter("unused", models["all"])
    for name, model in models.items():
        client.sync_adapter(name, model)
    mixed = machine.generate(client, "few", None, "all")
    assert len({own[0].logprobs.tobytes() for own in mixed.values()}) == 3

    for name in "unused", *models:
        client.drop_adapter(name)
    assert_same_bits(machine.generate(client, None)[None], mixed[None])
    for name, model in models.items():  # Each in another slot than before, and with a cold cache.
        client.sync_adapter(name, model)
        assert_same_bits(machine.generate(client, name)[name], mixed[name])

    before = client.status()
    for name, again in machine.generate(client, "all", "few", None).items():
        assert_same_bits(again, mixed[name])
    after = client.status()
    if machine is not INTERPRETER:  # There no prompt fills a page, and no text repeats.
        assert after.cached_tokens > before.cached_tokens
        assert after.accepted_tokens > before.accepted_tokens
    return mixed


def check_trainer(client, machine, models, rollouts):
    """No gap, PEFT's gradients, and no gap after a step and a sync."""
    model, batch = models["all"], collate(rollouts["all"])
    truth = differentiate(deepcopy(model), batch, stock)[1]
    options = {"dtype": getattr(torch, machine.dtype), "expert_dtype": client.status().expert_dtype}
    for name, each in models.items():
        make_exact(each.to(machine.device), merge_lora=False, **options)
        assert_no_gap(each, rollouts[name])
    with model.disable_adapter():
        assert_no_gap(model, rollouts[None])

    gradients = differentiate(model, batch.to(machine.device), exact)[1]
    torch.optim.Adam(model.parameters(), 1e-3).step()
    client.sync_adapter("all", model)
    later = machine.generate(client, "all")["all"]
    assert later[0].logprobs.tobytes() != rollouts["all"][0].logprobs.tobytes()
    assert_no_gap(model, later)

    errors = {
        name: float((gradients[name].cpu() - expected).norm() / expected.norm())
        for name, expected in truth.items()
    }
    assert all(error < 0.15 for error in errors.values()), errors


@torch.no_grad()
def assert_no_gap(model, rollouts):
    batch = collate(rollouts).to(model.device)
    logprobs = exact(model, batch)
    assert torch.equal(logprobs, batch.logprobs), (logprobs - batch.logprobs).abs().max()


def base_for(family, expert_dtype, **sizes):
    """Its experts are already rounded, so that PEFT computes with the same ones."""
    base = tiny_model(family, **sizes_for(expert_dtype) | sizes)
    return base if expert_dtype == "auto" else with_rounded_experts(base, expert_dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "expert_dtype", "layers", "flags"),
    [
        ("gpt_oss", "mxfp4", 1, ()),
        ("qwen3_moe", "bf12", 1, (*RANKS, "replicated")),
        ("deepseek_v3", "auto", 1, (*RANKS, "data")),
        ("qwen3_5_moe_text", "fp8", 3, ()),
    ],
)
def test_in_the_interpreter(interpreter, tmp_path, family, expert_dtype, layers, flags):
    base = base_for(family, expert_dtype, num_hidden_layers=layers)
    check(tmp_path, INTERPRETER, base, "--expert-dtype", expert_dtype, *flags)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "expert_dtype"), [("qwen3_moe", "auto"), ("glm4_moe_lite", "fp8")]
)
def test_on_a_gpu(tmp_path, family, expert_dtype):
    """The hidden size spans two splits of the kernels' first GEMM."""
    base = base_for(family, expert_dtype, hidden_size=640, num_hidden_layers=2)
    check(tmp_path, GPU, base, "--expert-dtype", expert_dtype)
