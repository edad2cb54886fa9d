"""Finds a Hugging Face checkpoint, or an adapter and its base, and reads config and weights."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from transformers import CONFIG_MAPPING, AutoConfig

from sampler.errors import StartupError, WeightError
from sampler.model import adapters, hub
from sampler.model.quantized import dequantized, read_scheme
from sampler.model.tensor_names import EMBEDDING, HEAD
from sampler.model.weight_files import (
    INDEX,
    PICKLE,
    SAFETENSORS,
    LazyTensor,
    language_model_tensors,
    read_file,
    read_json,
    weight_file_names,
)
from sampler.model.weight_map import WeightMap
from sampler_kernels.formats.base import ExpertFormat
from sampler_specs.reading import family_name, read_spec, text_prefix
from sampler_specs.spec import ModelSpec, SpecError

_KINDS = SAFETENSORS, PICKLE

log = logging.getLogger(__name__)


class Checkpoint:
    def __init__(self, model: str) -> None:
        """Reads the config only, so that a model is refused before its weights are downloaded."""
        self._own = self._base = hub.locate(model)
        self._adapter = None
        if (self._own.path / adapters.CONFIG).exists():
            self._own.fetch_first(adapters.WEIGHTS)
            self._adapter = adapters.Adapter(self._own.path)
            self._base = _locate_base(self._own, self._adapter)
        self.folder = self._file("tokenizer_config.json").parent
        """The tokenizer's."""
        try:
            self.spec = self._read_spec()
        except SpecError as error:
            raise StartupError(str(error)) from error

    def _file(self, name: str) -> Path:
        """An adapter's folder overrides its base's."""
        return (self._own if (self._own.path / name).exists() else self._base).path / name

    def _read_spec(self) -> ModelSpec:
        path = self._file("config.json")
        if not path.exists() and (saves := list(path.parent.glob("checkpoint-*"))):
            last = max(saves, key=lambda save: (len(save.name), save.name))
            raise StartupError(
                f"{path.parent} has no config.json; name a checkpoint, such as {last}"
            )
        stored = read_json(self._base.path / "config.json")
        self.prefix = text_prefix(stored.get("model_type"))
        try:
            self._whole_config: Any = _read_config(path)
        except Exception as error:  # transformers' validators raise classes of their own
            raise StartupError(f"{path} is invalid: {error}") from error
        self.config: Any = self._whole_config.get_text_config()
        """Describes the weights once they are dequantized and merged."""
        if self.config is not self._whole_config and stored.get("tie_word_embeddings"):
            self.config.tie_word_embeddings = True
        self.scheme = read_scheme(
            stored.get("quantization_config")
            or (stored.get("text_config") or {}).get("quantization_config")
        )
        vars(self.config).pop("quantization_config", None)
        if self._adapter and self._adapter.vocab_size:
            self.config.vocab_size = self._adapter.vocab_size
        generation = self._file("generation_config.json")
        more_eos = read_json(generation).get("eos_token_id") if generation.exists() else None
        return read_spec(self.config, more_eos)

    def tensors(self, dtype: torch.dtype) -> dict[str, LazyTensor]:
        """The weights of a model that computes in `dtype`. Downloads them if need be."""
        stored = language_model_tensors(map(read_file, self._weight_files()), self.prefix)
        with self._fitting():
            tensors = dequantized(stored, self.scheme, dtype)
            if not self._adapter:
                return tensors
            if EMBEDDING in tensors:  # Narrowing the base before the merge would round twice.
                dtype = torch.promote_types(tensors[EMBEDDING].load().dtype, dtype)
            return self._adapter.merged(self._whole_config, tensors, dtype)

    def is_rounded_again_by(self, expert_format: ExpertFormat) -> bool:
        """Whether this is a quantized release whose experts the format can change."""
        if not (self.scheme and expert_format.quantized):
            return False
        adapted = self._adapter is not None and self._adapter.changes_experts
        return adapted or self.scheme.method != expert_format.keeps_quant_method

    def has_own_head(self, tensors: Mapping[str, LazyTensor]) -> bool:
        with self._fitting():
            both = HEAD in tensors and EMBEDDING in tensors
            return both and not torch.equal(tensors[HEAD].load(), tensors[EMBEDDING].load())

    def load(self, tensors: Mapping[str, LazyTensor], weight_map: WeightMap, quiet: bool) -> None:
        with self._fitting():
            weight_map.check({name: tensor.shape for name, tensor in tensors.items()})
            console = Console(stderr=True)
            for name in track(tensors, "Loading weights", console=console, disable=quiet):
                if weight_map.pieces(name):
                    weight_map.write(name, tensors[name].load())

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        try:
            yield
        except WeightError as error:
            raise StartupError(f"{self._base.path} does not fit its config: {error}") from error

    def _weight_files(self) -> list[Path]:
        folder = self._base.path
        self._base.fetch_first([SAFETENSORS, INDEX, PICKLE])
        names = weight_file_names(folder, _KINDS) or [SAFETENSORS]
        self._base.fetch(names)
        if missing := [name for name in names if not (folder / name).exists()]:
            raise StartupError(
                f"{folder} has no {missing[0]}; --random-weights serves a config without weights"
            )
        return [folder / name for name in names]


def _read_config(path: Path) -> Any:
    stored = read_json(path)
    if (name := family_name(stored.get("model_type"))) != str(stored.get("model_type")):
        return CONFIG_MAPPING[name].from_dict(stored | {"model_type": name})
    return AutoConfig.from_pretrained(path.parent, trust_remote_code=False)


def _locate_base(own: hub.Folder, adapter: adapters.Adapter) -> hub.Folder:
    """As in transformers, a whole model in a local adapter's folder is its base."""
    whole = (own.path / "config.json").exists() and weight_file_names(own.path, _KINDS)
    if whole and not own.hub_name:
        log.warning(
            "Applying the adapter in %s to the weights beside it. If they include it already, "
            "remove %s", own.path, adapters.CONFIG,
        )  # fmt: skip
        return own
    where = f"base_model_name_or_path in {adapter.folder / adapters.CONFIG}"
    if not adapter.base:
        raise StartupError(f"{where} is empty; set it to the model that the adapter was trained on")
    try:
        base = hub.locate(adapter.base, adapter.base_revision)
    except StartupError as error:
        raise StartupError(f"{where} must name the adapter's base model. {error}") from error
    if (base.path / adapters.CONFIG).exists():
        raise StartupError(f"{where} names {adapter.base}, which is an adapter too; merge it first")
    return base
