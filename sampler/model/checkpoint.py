"""Finds a Hugging Face checkpoint, and reads its config and its safetensors."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from sampler.errors import StartupError, WeightError
from sampler.model import hub
from sampler.model.weight_map import WeightMap
from sampler_specs.reading import read_spec, require, text_prefix
from sampler_specs.spec import ModelSpec, SpecError

INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, model: str) -> None:
        """Reads the config only, so that a model is refused before its weights are downloaded."""
        self._hub_name = hub.hub_name(model)
        self.folder = hub.fetch_small_files(model) if self._hub_name else Path(model)
        try:
            self.spec = self._read_spec()
        except SpecError as error:
            raise StartupError(str(error)) from error

    def _read_spec(self) -> ModelSpec:
        model_type = _read_json(self.folder / "config.json").get("model_type")
        self.prefix = text_prefix(model_type)
        try:
            whole: Any = AutoConfig.from_pretrained(self.folder)
        except Exception as error:  # transformers' validators raise classes of their own
            raise StartupError(f"{self.folder / 'config.json'} is invalid: {error}") from error
        require("quantization_config", getattr(whole, "quantization_config", None), [None])
        self.config: Any = whole.get_text_config()
        generation = self.folder / "generation_config.json"
        more_eos = _read_json(generation).get("eos_token_id") if generation.exists() else None
        return read_spec(self.config, more_eos)

    def load(self, weight_map: WeightMap, quiet: bool = False) -> None:
        with ExitStack() as stack:
            try:
                slices: dict[str, Any] = {}
                for path in self._weight_files():
                    reader = stack.enter_context(safe_open(path, "pt"))
                    for key in reader.keys():  # noqa: SIM118
                        if key.startswith(self.prefix):
                            slices[key.removeprefix(self.prefix)] = reader.get_slice(key)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from error
            try:
                _copy_tensors(slices, weight_map, quiet)
            except WeightError as error:
                raise StartupError(f"{self.folder} does not fit its config: {error}") from error

    def _weight_files(self) -> list[Path]:
        names = weight_file_names(self.folder)
        if self._hub_name:
            hub.fetch_files(self._hub_name, self.folder, names)
        if missing := [name for name in names if not (self.folder / name).exists()]:
            raise StartupError(
                f"{self.folder} has no {missing[0]}. Weights must be safetensors; "
                "--random-weights serves a config without them"
            )
        return [self.folder / name for name in names]


def weight_file_names(folder: Path) -> list[str]:
    # As in transformers, a single file wins over an index left by an earlier save.
    if (folder / INDEX).exists() and not (folder / "model.safetensors").exists():
        return _indexed_files(folder / INDEX)
    return ["model.safetensors"]


def _copy_tensors(slices: dict[str, Any], weight_map: WeightMap, quiet: bool) -> None:
    weight_map.check({name: stored.get_shape() for name, stored in slices.items()})
    for name in track(slices, "Loading weights", console=Console(stderr=True), disable=quiet):
        if not weight_map.pieces(name):
            continue
        tensor = slices[name][...]
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise WeightError(f"{name} is {tensor.dtype}, and quantized weights are not supported")
        tied_to = weight_map.ties.get(name)
        if tied_to in slices and not torch.equal(tensor, slices[tied_to][...]):
            raise WeightError(f"{name} is tied to {tied_to}, but differs from it")
        weight_map.write(name, tensor)


def _indexed_files(index: Path) -> list[str]:
    """Judges names, not where they resolve to: the hub's cache links each file to a blob."""
    weight_map = _read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise StartupError(f"{index} names {name}, which is outside the model's folder")
    return sorted(set(weight_map.values()))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content
