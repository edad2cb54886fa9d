"""Which files of a folder hold its weights, and their tensors by a causal model's names."""

import json
import logging
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from sampler.errors import StartupError
from sampler_specs.wrappers import plain_name

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
INDEX = f"{SAFETENSORS}.index.json"
_DECODER_PARTS = ("embed_tokens.", "layers.", "norm.")

log = logging.getLogger(__name__)


class LazyTensor(NamedTuple):
    """Takes no memory until it is loaded."""

    shape: Sequence[int]
    load: Callable[[], Tensor]


def weight_file_names(folder: Path, kinds: Sequence[str] = (SAFETENSORS,)) -> list[str]:
    """Those of the first kind that the folder has; empty if it has none."""
    for name in kinds:
        # As in transformers, a single file wins over an index left by an earlier save.
        if (folder / name).exists():
            return [name]
        if (index := folder / f"{name}.index.json").exists():
            return _indexed_files(index)
    return []


def read_file(path: Path) -> dict[str, Tensor]:
    """Mapped, not copied. A pickle may hold only tensors, so it runs no code."""
    try:
        if path.suffix not in (".bin", ".pt"):
            return load_file(path)
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise anything.
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise StartupError(f"{path} does not hold a state dict")
    return {name: tensor.detach() for name, tensor in content.items()}


def language_model_tensors(files: Iterable[dict[str, Tensor]], prefix: str) -> dict[str, Tensor]:
    """Leaves out other modules, such as a value head. `prefix` is as in `text_prefix`."""
    tensors: dict[str, Tensor] = {}
    originals: dict[str, str] = {}
    others: set[str] = set()
    for original, tensor in (pair for file in files for pair in file.items()):
        name = plain_name(original).removeprefix(prefix)
        if name.startswith(_DECODER_PARTS):  # Saved from the decoder alone, as by AutoModel.
            name = f"model.{name}"
        if not name.startswith(("model.", "lm_head.")):
            others.add(name.partition(".")[0])
        elif originals.setdefault(name, original) != original:
            raise StartupError(f"{originals[name]} and {original} both name {name}")
        else:
            tensors[name] = tensor
    if others:
        log.warning(
            "Ignoring what is not part of the language model: %s", ", ".join(sorted(others))
        )
    return tensors


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def _indexed_files(index: Path) -> list[str]:
    """Judges names, not where they resolve to: the hub's cache links each file to a blob."""
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise StartupError(f"{index} names {name}, which is outside the model's folder")
    return sorted(set(weight_map.values()))
