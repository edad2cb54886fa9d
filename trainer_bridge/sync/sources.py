"""Reads whatever holds the trainer's weights as tensors with transformers' names."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sampler_protos.errors import invalid
from sampler_specs.wrappers import plain_name

Source = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    tensor: Tensor
    merges: tuple[Callable[[Tensor], Tensor], ...] = ()
    """Each takes the tensor, and returns a changed copy, such as with an adapter merged in."""

    def load(self) -> Tensor:
        """The whole tensor. If it is sharded, every rank must call this."""
        whole = gather(self.tensor)
        for merge in self.merges:
            whole = merge(whole)
        return whole


@dataclass(frozen=True)
class Contents:
    entries: Iterator[Entry]
    known: list[Entry]
    """All entries; empty if the source is an iterator, which may create its tensors lazily."""
    device: torch.device
    sharded: bool

    @property
    def rereadable(self) -> bool:
        return bool(self.known) and not self.sharded


def read(source: Source) -> Contents:
    if isinstance(source, nn.Module):
        refuse_fsdp1(source)
        known = _read_module(source)
    elif isinstance(source, Mapping):
        known = list(_entries(source.items()))
    elif isinstance(source, list | tuple):
        known = list(_entries(source))
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes | Tensor):
        known = None
    else:
        raise invalid(
            "the source must be a module, a state dict or an iterable of (name, tensor), "
            f"not {type(source).__name__}"
        )
    entries = _entries(source) if known is None else iter(known)  # type: ignore[arg-type]
    return contents_of(entries, known)


def contents_of(entries: Iterator[Entry], known: list[Entry] | None) -> Contents:
    seen = known or list(itertools.islice(entries, 1))
    if not seen:
        raise invalid("the source holds no tensors")
    devices = (_whole_device(entry.tensor) for entry in seen)
    device = next((device for device in devices if device.type == "cuda"), None)
    return Contents(
        entries if known else itertools.chain(seen, entries),
        known or [],
        device or torch.device("cpu"),
        any(is_sharded(entry.tensor) for entry in seen),
    )


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # A DTensor, whose module is slow to import.


def refuse_fsdp1(model: nn.Module) -> None:
    """Its `state_dict` is a collective, which hangs if one rank calls it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if not (fsdp and torch.distributed.is_initialized()):  # Spares most syncs the search.
        return
    if any(isinstance(m, fsdp.FullyShardedDataParallel) for m in model.modules()):
        raise invalid(
            "FSDP1 (FullyShardedDataParallel) models are not supported; use FSDP2 (fully_shard), "
            "or gather a full state dict on all ranks and sync it from one"
        )


def _whole_device(tensor: Any) -> torch.device:
    """Shards that are offloaded to the CPU are gathered on the GPU: NCCL takes no CPU tensors."""
    if is_sharded(tensor) and tensor.is_cpu and tensor.device_mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    device: torch.device = tensor.device
    return device


def gather(tensor: Any) -> Tensor:
    whole: Tensor = tensor.to(_whole_device(tensor)).full_tensor() if is_sharded(tensor) else tensor
    return whole


def _entries(pairs: Iterable[Any]) -> Iterator[Entry]:
    originals: dict[str, str] = {}
    for pair in pairs:
        match pair:
            case (str(original), Tensor() as tensor):
                name = plain_name(original)
            case _:
                raise invalid(f"expected a (name, tensor) pair, not {_sketch(pair)}")
        if name in originals:
            raise invalid(f"{originals[name]} and {original} both name {name}")
        originals[name] = original
        if name.endswith("inv_freq"):  # Derived from the config; old checkpoints store it.
            continue
        if ".lora_" in name or ".base_layer." in name:
            raise invalid(f"{original} is part of a LoRA layer; pass the PEFT model itself")
        yield checked_entry(name, original, tensor)


def checked_entry(name: str, original: str, tensor: Tensor) -> Entry:
    if tensor.is_meta:
        raise invalid(f"{original} is on the meta device, so it has no values")
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise invalid(f"{original} has dtype {tensor.dtype}; dequantize it first")
    return Entry(name, tensor)


def _sketch(value: object) -> str:
    if isinstance(value, tuple | list) and len(value) == 2:
        return f"({value[0]!r:.100}, {type(value[1]).__name__})"
    return type(value).__name__


def _read_module(module: nn.Module) -> list[Entry]:
    # state_dict has the buffers too, and makes FSDP2 put its full-precision shards back.
    state = module.state_dict()
    # `hasattr` is slow on modules, so skip the search unless PEFT has been imported.
    if "peft" not in sys.modules or not any(hasattr(m, "peft_config") for m in module.modules()):
        return list(_entries(state.items()))

    from trainer_bridge.sync.lora import split_adapters  # PEFT is optional.

    bases, merges = split_adapters(module)
    return [Entry(e.name, e.tensor, merges[e.name]) for e in _entries(bases)]
