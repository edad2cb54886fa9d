"""Turns exact mode on for one model, and off again."""

from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from sampler_kernels.backends import UnsupportedError, select_kernels
from sampler_kernels.formats import EXPERT_FORMATS, format_named
from sampler_specs.obstacles import mixer_obstacle
from sampler_specs.reading import family_of
from trainer_bridge.exact import modules
from trainer_bridge.exact.router import Router
from trainer_bridge.exact.support import Setup, checked_spec, language_model, refusal, text_decoder
from trainer_bridge.overrides import override

_EXPERTS = "moe_sampler"


def make_exact(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    expert_dtype: str | None = None,
    backend: Literal["triton", "torch"] = "triton",
    merge_lora: bool = True,
) -> ExitStack:
    """Make `model` compute with the sampler's kernels until the result is closed or exited.

    `dtype` is the sampler's; by default that of the weights, unless they are float32.
    Pass `status().expert_dtype` as `expert_dtype`, so that the experts are quantized as the
    sampler's are. The torch `backend` runs anywhere, and is close to the sampler but not equal.
    A LoRA adapter is merged into the weights, as by `sync_weights`; with `merge_lora=False` it is
    computed beside them, as after `sync_adapter`.
    Call this once the model is on its device and sharded.
    """
    inner = language_model(model)
    if isinstance(inner.lm_head.forward, modules.Head):
        raise RuntimeError("this model is already in exact mode")
    for module in model.modules():
        if hasattr(module, "reshard"):  # Makes FSDP2 expose its full-precision parameters.
            module.reshard()  # type: ignore[operator]
    spec = checked_spec(inner, merge_lora)
    weight = inner.lm_head.weight
    if dtype is None and weight.dtype == torch.float32:
        raise ValueError("the weights are float32, so pass the sampler's dtype to make_exact")
    dtype = dtype or weight.dtype
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise refusal(f"dtype {dtype!r}")
    formats = {each.dtype_name(dtype): each for each in map(format_named, EXPERT_FORMATS)}
    if expert_dtype and expert_dtype not in formats:
        names = " or ".join(map(repr, reversed(formats)))
        raise ValueError(f"expert_dtype must be {names}, not {expert_dtype!r}")
    expert_format = formats[expert_dtype] if expert_dtype else format_named("auto")
    if obstacle := expert_format.obstacle(spec.hidden_size, spec.expert_size):
        raise ValueError(f"expert_dtype {obstacle}")
    if backend not in ("triton", "torch"):
        raise ValueError(f"backend must be 'triton' or 'torch', not {backend!r}")
    try:
        kernels = select_kernels(weight.device, dtype, backend, backend, latent=bool(spec.latent))
    except UnsupportedError as error:
        raise refusal(f"a model on {weight.device}: {error.__cause__ or error}") from error
    if kernels.triton and (limit := mixer_obstacle(spec)):
        raise refusal(f"this shape: the Triton kernels take {limit}")

    with ExitStack() as undo:
        _install(inner, Setup(spec, kernels, dtype, expert_format, merge_lora), undo)
        return undo.pop_all()


def _install(model: Any, setup: Setup, undo: ExitStack) -> None:
    replace = partial(override, undo)
    ALL_EXPERTS_FUNCTIONS.register(_EXPERTS, modules.stacked_experts)
    decoder = text_decoder(model)
    family, experts_config = family_of(decoder.config.model_type), copy(decoder.config)
    experts_config._experts_implementation = _EXPERTS

    for name, module in decoder.named_modules():
        if type(module).__name__.endswith("Experts"):
            replace(module, "config", experts_config)
            replace(module, "exact_setup", setup)
        if forward := modules.forward_for(setup, family, module):
            if isinstance(forward, Router) and "forward" in vars(module):
                raise refusal(f"a replaced forward on {name}: enter replay_routes after make_exact")
            replace(module, "forward", forward)
    replace(decoder, "forward", modules.ModelForward(setup, decoder))
    replace(model.lm_head, "forward", modules.Head(setup, model.lm_head))
