"""Random PEFT adapters for the tiny models."""

from copy import deepcopy

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def linear_layers(model):
    """All but the head and the routers."""
    linear = (name for name, module in model.named_modules() if type(module) is torch.nn.Linear)
    return [name for name in linear if not name.endswith(("lm_head", ".wg", "router.layer"))]


def adapted(model, seed=0, *, experts=False, **options):
    """A copy of the model with an adapter, by default on all of its linear layers."""
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": linear_layers(model)}
    if experts:
        defaults["target_parameters"] = EXPERTS
    result = get_peft_model(deepcopy(model), LoraConfig(**defaults | options))
    generator = torch.Generator().manual_seed(seed)
    for name, weight in result.named_parameters():
        if "lora_" in name:
            values = torch.randn(weight.shape, generator=generator)
            weight.data.copy_(values * 0.4 * model.config.get_text_config().hidden_size ** -0.5)
    return result.eval()


def saved(model):
    """The config and the tensors that PEFT would save."""
    return model.peft_config["default"].to_dict(), get_peft_model_state_dict(model)


def load(slots, slot, model):
    config, tensors = saved(model)
    slots.write(slot, slots.check(config, {n: t.shape for n, t in tensors.items()}), tensors)
