"""With `merge_lora=False`, exact mode computes what PEFT computes, at the adapter's cost."""

import pytest
import torch
from peft import LoraConfig
from torch.utils.flop_counter import FlopCounterMode

from tests.lora import adapted
from tests.tiny import sizes_for, tiny_model, with_rounded_experts
from tests.trainer_bridge.exact.cases import (
    VARIED,
    assert_close,
    differentiate,
    exact,
    random_batch,
    stock,
)
from trainer_bridge import make_exact

UNMERGED = {"dtype": torch.float32, "backend": "torch", "merge_lora": False}


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next", *VARIED])
def test_values_and_gradients_match_peft(family):
    model = adapted(tiny_model(family), experts=True, use_rslora=True, rank_pattern={"o_proj": 9})
    batch = random_batch(model)
    expected = differentiate(model, batch, stock)
    with make_exact(model, **UNMERGED):
        assert_close(differentiate(model, batch, exact), expected)


@pytest.mark.parametrize("stack", ["gate_up_proj", "down_proj"])
def test_so_do_those_of_a_few_layers_over_packed_experts_with_checkpointing(stack):
    base = tiny_model("qwen2_moe", **sizes_for("mxfp4"))
    options = {"target_modules": ["k_proj", "o_proj"], "target_parameters": [f"experts.{stack}"]}
    model, batch = adapted(base, **options).train(), random_batch(base)
    expected = differentiate(adapted(with_rounded_experts(base, "mxfp4"), **options), batch, stock)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with make_exact(model, expert_dtype="mxfp4", **UNMERGED):
        assert_close(differentiate(model, batch, exact), expected)


def test_the_active_adapter_counts_and_a_disabled_one_gives_the_base():
    base = tiny_model("mixtral")
    model, batch = adapted(base, experts=True), random_batch(base)
    model.add_adapter("other", LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.set_adapter("other")
    expected = stock(model, batch)
    with make_exact(model, **UNMERGED):
        assert_close(exact(model, batch), expected)
        with model.disable_adapter():
            assert_close(exact(model, batch), stock(base, batch))
        model.base_model.set_adapter(["default", "other"])
        with pytest.raises(ValueError, match="several active adapters: default, other"):
            exact(model, batch)
        model.merge_adapter()
        with pytest.raises(ValueError, match="call unmerge_adapter"):
            exact(model, batch)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", ["lm_head", "wg"])
def test_an_adapter_that_the_sampler_has_no_slot_for_is_refused(target):
    model = adapted(tiny_model("hunyuan_v1_moe"), target_modules=[target])
    with pytest.raises(ValueError, match=f"{target}, which must be merged"):
        make_exact(model, **UNMERGED)


def test_the_backward_pass_forms_no_gradient_of_a_base_weight():
    base = tiny_model("llama", hidden_size=256, intermediate_size=256)
    model, batch, flops = adapted(base, r=1), random_batch(base), {}
    for merge in False, True:
        with make_exact(model, **UNMERGED | {"merge_lora": merge}):
            loss = exact(model, batch).sum()
            with FlopCounterMode(display=False) as counter:
                loss.backward()
        flops[merge] = counter.get_total_flops()
    weights = sum(p.numel() for name, p in base.named_parameters() if "_proj.weight" in name)
    assert flops[True] - flops[False] > 0.9 * 2 * batch.input_ids.numel() * weights
