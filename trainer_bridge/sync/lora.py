"""Reads a PEFT model as base tensors, each with the merges that apply its adapters to it.

PEFT merges into the base weights, and in bfloat16 unmerging does not undo that. So each merge
runs on a float32 copy of one layer.
"""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from sampler_protos.errors import invalid
from sampler_specs.wrappers import plain_name
from trainer_bridge.sync.sources import gather, is_sharded

Merge = Callable[[Tensor], Tensor]

_mergeable_kinds: set[tuple[object, ...]] = set()


class _Weight(NamedTuple):
    base: Tensor
    layers: tuple[Any, ...]
    """The adapter layers that change it, innermost first."""


def split_adapters(
    model: nn.Module, may_untie: bool = False
) -> tuple[list[tuple[str, Tensor]], dict[str, tuple[Merge, ...]]]:
    """The tensors that the model's forward pass uses, and the merges for each of them."""
    _check_methods(model)
    weights = {plain_name(name): weight for name, weight in _weights(model, "", ())}
    for name, twin in _ties(model).items():
        if name not in weights:  # The model is part of a larger module, which the sampler refuses.
            continue
        if may_untie and _memory(weights[name]) != _memory(weights[twin]):
            continue
        _check_tied(name, twin, weights)
        if weights[name].layers:
            # Merged separately, the two could differ in their last bits.
            weights[name] = weights[twin]
    merges: dict[str, tuple[Merge, ...]] = {}
    for name, (_, layers) in weights.items():
        attribute = name.rpartition(".")[2]
        for layer in layers:
            _check_mergeable(name, layer, attribute)
        merges[name] = tuple(partial(_merge, layer, attribute, gather) for layer in layers)
    return [(name, weight.base.detach()) for name, weight in weights.items()], merges


def _weights(module: Any, prefix: str, layers: tuple[Any, ...]) -> Iterator[tuple[str, _Weight]]:
    """Walks the model as its forward pass does, leaving PEFT's wrappers out of the names."""
    if isinstance(module, BaseTuner):  # Its other children are what its adapters share.
        yield from _weights(module.model, f"{prefix}model.", ())
    elif isinstance(module, TrainableTokensWrapper):
        yield from _weights(module.token_adapter, prefix, layers)
    elif isinstance(module, ModulesToSaveWrapper):
        active = [] if module.disable_adapters else module.active_adapters
        copies = [module.modules_to_save[name] for name in active if name in module.modules_to_save]
        yield from _weights(copies[0] if copies else module.original_module, prefix, layers)
    elif isinstance(module, BaseTunerLayer):
        if module.merged and module.disable_adapters:
            raise invalid(f"the adapter of {prefix[:-1]} is merged and disabled; unmerge it first")
        unmerged = not module.merged and not module.disable_adapters
        applies = unmerged and set(module.active_adapters) & set(
            module._all_available_adapter_names()
        )
        inner: Any = module._modules["base_layer"]  # type: ignore[attr-defined]
        yield from _weights(inner, prefix, (module, *layers) if applies else layers)
    else:
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                own = tuple(layer for layer in layers if _changes(layer, name))
                yield prefix + name, _Weight(tensor, own)
        for name, child in module._modules.items():
            if child is not None:
                yield from _weights(child, f"{prefix}{name}.", ())


def _changes(layer: Any, attribute: str) -> bool:
    """An adapter from `target_parameters` has one parameter. Others may change a bias too."""
    return bool(getattr(layer, "parameter_name", attribute) == attribute)


def _merge(layer: Any, attribute: str, read: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
    """What PEFT's merge makes of `value` as the base layer's `attribute`. `read` unshards."""
    base = _shell(layer.get_base_layer())
    for name, tensor in base._parameters.items():
        if tensor is not None and _changes(layer, name):
            whole = value if name == attribute else read(tensor)
            base._parameters[name] = nn.Parameter(whole.to(torch.float32, copy=True), False)
    adapter = _copy_adapter(layer, read)
    adapter._modules["base_layer"] = base
    names = set(base.state_dict())
    adapter.merge()
    merged = adapter.get_base_layer()
    if added := merged.state_dict().keys() - names:
        raise ValueError(f"merging adds a {min(added)}, which the model lacks")
    result: Tensor = getattr(merged, attribute).detach()
    return result


def _shell(module: nn.Module) -> Any:
    """Shares the module's tensors and children, but no container. deepcopy would follow hooks."""
    shell = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(shell)[name] = copy(value) if isinstance(value, dict | list | set) else value
    shell.training = False  # Some methods apply dropout to the term that they merge.
    return shell


def _copy_adapter(module: nn.Module, read: Callable[[Tensor], Tensor]) -> Any:
    """A copy with tensors of its own, except in the base layer."""
    shell = _shell(module)
    for name, tensor in shell._parameters.items():
        if tensor is not None:
            shell._parameters[name] = nn.Parameter(read(tensor).clone(), False)
    for name, child in shell._modules.items():
        if child is not None and name != "base_layer":
            shell._modules[name] = _copy_adapter(child, read)
    return shell


def _check_methods(model: nn.Module) -> None:
    """These methods change the forward pass in ways that no adapter layer shows."""
    for module in model.modules():
        for config in module.peft_config.values() if isinstance(module, PeftModel) else ():
            if config.is_prompt_learning or config.peft_type in ("ADAPTION_PROMPT", "XLORA"):
                raise invalid(f"PEFT cannot merge {type(config).__name__} into the weights")


def _check_mergeable(name: str, layer: Any, attribute: str) -> None:
    """Tries each kind of layer once, so that a refusal comes before any weight is sent."""
    variants = [(key, type(value)) for key, value in getattr(layer, "lora_variant", {}).items()]
    kind = (type(layer), *layer.active_adapters, *variants, *dict(layer.named_parameters()))
    if kind in _mergeable_kinds:
        return

    def without_gathering(tensor: Any) -> Any:
        if not is_sharded(tensor):
            return tensor
        return torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device_mesh.device_type)

    value = getattr(layer.get_base_layer(), attribute)
    try:
        _merge(layer, attribute, without_gathering, without_gathering(value))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        raise invalid(f"PEFT cannot merge the adapter of {name}: {error!r}") from error
    _mergeable_kinds.add(kind)


def _ties(model: nn.Module) -> dict[str, str]:
    """The weights that the outermost transformers model's config ties to others."""
    for module in model.modules():
        if hasattr(type(module), "get_expanded_tied_weights_keys"):
            tied = getattr(module.config, "tie_word_embeddings", False)
            keys: Any = module._tied_weights_keys if tied else None
            return {plain_name(name): plain_name(twin) for name, twin in (keys or {}).items()}
    return {}


def _check_tied(name: str, twin: str, weights: dict[str, _Weight]) -> None:
    """Compares memory, not values: separate copies are equal until the first step."""
    if _memory(weights[name]) != _memory(weights[twin]):
        raise invalid(
            f"{name} is tied to {twin}, but PEFT trains them separately, and the sampler holds "
            "only one. Set ensure_weight_tying=True in the PEFT config, or adapt neither"
        )


def _memory(weight: _Weight) -> set[int]:
    """The addresses of the base tensor and of its active adapters' parameters."""
    tensors: list[Any] = [weight.base]
    for layer in weight.layers:
        for name, parameter in layer.named_parameters():
            if set(name.split(".")) & set(layer.active_adapters):
                tensors.append(parameter)
    return {(t.to_local() if is_sharded(t) else t).untyped_storage().data_ptr() for t in tensors}
