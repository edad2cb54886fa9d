"""Restores a model from a `Trainer` checkpoint: every weight, or an error that names one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor

from trainer_bridge.sync.sources import gather, is_sharded


def restore_model(model: Any, folder: Path) -> None:
    if not folder.is_dir():
        raise ValueError(f"Can't find a valid checkpoint at {folder}")
    with torch.random.fork_rng(devices=[]):
        (_restore_adapters if is_peft_model(model) else _restore_whole)(model, folder)


def _restore_whole(model: Any, folder: Path) -> None:
    """`save_pretrained` renames and splits tensors, and only `from_pretrained` undoes that."""
    widest = max((weight.dtype for weight in model.parameters()), key=lambda dtype: dtype.itemsize)
    saved, report = type(model).from_pretrained(folder, dtype=widest, output_loading_info=True)
    _require_match(folder, report["missing_keys"], report["unexpected_keys"])
    model.load_state_dict(saved.state_dict())


def _restore_adapters(model: Any, folder: Path) -> None:
    from peft import load_peft_weights, set_peft_model_state_dict

    for name in model.peft_config:
        place = folder if name == "default" else folder / name
        if not (place / "adapter_config.json").exists():
            if name in model.active_adapters:
                raise ValueError(f"{folder} does not hold the adapter {name!r}")
            continue  # Such as TRL's frozen reference, if the KL term is new.
        weights = load_peft_weights(str(place), device="cpu")
        report: Any = set_peft_model_state_dict(model, weights, name)
        trained = {key for key, weight in model.named_parameters() if weight.requires_grad}
        missing = [key for key in report.missing_keys if key in trained and name in key.split(".")]
        _require_match(place, missing, report.unexpected_keys)


def _require_match(folder: Path, missing: Any, unexpected: Any) -> None:
    if missing:
        raise ValueError(f"{folder} was saved from another model: it lacks {min(missing)}")
    if unexpected:
        raise ValueError(f"{folder} was saved from another model: it has {min(unexpected)}")


def trained_outside_adapters(model: Any) -> dict[str, Tensor]:
    """Base weights that were unfrozen by hand, such as routers, which PEFT does not save."""
    if not is_peft_model(model):
        return {}
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight.requires_grad and model.peft_config.keys().isdisjoint(name.split("."))
    }


def save_tensors(tensors: Mapping[str, Tensor], path: Path, *, write: bool) -> None:
    """If they are sharded, every rank must call this."""
    whole = {}
    for name, tensor in tensors.items():
        gathered = gather(tensor.detach())
        if write:
            whole[name] = gathered.cpu()
    if write:
        torch.save(whole, path)


@torch.no_grad()
def restore_tensors(tensors: Mapping[str, Any], path: Path) -> None:
    saved = torch.load(path, mmap=True, weights_only=True)
    _require_match(path, tensors.keys() - saved.keys(), saved.keys() - tensors.keys())
    for name, tensor in tensors.items():
        value = saved[name]
        if is_sharded(tensor):
            from torch.distributed.tensor import distribute_tensor

            value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
        tensor.copy_(value)
