"""Merges a saved PEFT adapter into its base model, to the bits that a sync of the two gives."""

import re
from collections.abc import Mapping
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sampler.errors import StartupError, WeightError
from sampler.model.tensor_names import EMBEDDING
from sampler.model.weight_files import LazyTensor, read_file, read_json
from sampler_specs.reading import family_of
from sampler_specs.wrappers import MULTIMODAL, plain_name

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
UNFROZEN = "unfrozen_weights.pt"
"""Where `SamplerGRPOTrainer` saves the base weights that it trained, which PEFT leaves out."""
_SPARE_COPY = re.compile(r"\.(embed_tokens|lm_head)\.(modules_to_save|token_adapter)\.")


class Adapter:
    def __init__(self, folder: Path) -> None:
        if not find_spec("peft"):
            raise StartupError(f"{folder} holds an adapter, which needs PEFT: pip install peft")
        self.folder, settings = folder, read_json(folder / CONFIG)
        self.base: str = str(settings.get("base_model_name_or_path") or "")
        self.base_revision: str | None = settings.get("revision")
        if not (files := [folder / name for name in WEIGHTS if (folder / name).exists()]):
            raise StartupError(f"{folder} has an {CONFIG}, but no {WEIGHTS[0]}")
        self.vocab_size: int | None = None
        """Set if the adapter has its own embedding, as it does after tokens were added."""
        saved = read_file(files[0])
        self._multimodal = any(MULTIMODAL in name for name in saved)
        for name, tensor in saved.items():
            if (
                plain_name(name).replace(".token_adapter", "").replace(".base_layer", "")
                == EMBEDDING
            ):
                self.vocab_size = len(tensor)

    @property
    def changes_experts(self) -> bool:
        files = (self.folder / name for name in (*WEIGHTS, UNFROZEN))
        names = (name for path in files if path.exists() for name in read_file(path))
        return any(".experts." in name for name in names)

    def merged(
        self, whole_config: Any, base: Mapping[str, LazyTensor], dtype: torch.dtype
    ) -> dict[str, LazyTensor]:
        """Holds the whole base model in host memory, in `dtype`. Merges a tensor at a time."""
        from trainer_bridge.sync.lora import split_adapters
        from trainer_bridge.sync.sources import Entry

        config = whole_config.get_text_config()
        model = _base_model(config, {name: weight.load() for name, weight in base.items()}, dtype)
        if self._multimodal and config is not whole_config:
            model = _as_multimodal(model, whole_config)
        unused = family_of(config.model_type).names.unused
        try:
            bases, merges = split_adapters(self._attach(model, unused), may_untie=True)
        except Exception as error:  # PEFT's errors share no base class.
            raise StartupError(f"cannot apply the adapter in {self.folder}: {error}") from error
        return {
            name: LazyTensor(tensor.shape, Entry(name, tensor, merges[name]).load)
            for name, tensor in bases
        }

    def _attach(self, model: Any, unused: tuple[str, ...]) -> Any:
        from peft import PeftConfig, PeftModel

        settings = PeftConfig.from_pretrained(str(self.folder))
        settings.inference_mode = True
        adapted = PeftModel(model, settings)
        report = adapted.load_adapter(str(self.folder), "default", torch_device="cpu")
        # PEFT saves a resized embedding and head under further names, which it does not read.
        unknown = [name for name in report.unexpected_keys if not _SPARE_COPY.search(name)]
        unknown = [name for name in unknown if not plain_name(name).startswith(unused)]
        _require_match(report.missing_keys, unknown)
        if (self.folder / UNFROZEN).exists():
            weights = {plain_name(name): weight for name, weight in adapted.named_parameters()}
            saved = {plain_name(name): t for name, t in read_file(self.folder / UNFROZEN).items()}
            saved = {name: t for name, t in saved.items() if not name.startswith(unused)}
            _require_match([], saved.keys() - weights.keys())
            for name, tensor in saved.items():
                weights[name].data = tensor
        return adapted


def _base_model(config: Any, tensors: dict[str, Tensor], dtype: torch.dtype) -> Any:
    """With `config`'s vocabulary, whatever that of the tensors."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    stored = deepcopy(config)
    stored.vocab_size = len(tensors[EMBEDDING]) if EMBEDDING in tensors else config.vocab_size
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    try:
        model, report = kind.from_pretrained(
            None, config=stored, state_dict=tensors, dtype=dtype, output_loading_info=True
        )
    except RuntimeError as error:
        raise WeightError(str(error)) from error
    _require_match(report["missing_keys"], report["unexpected_keys"])
    if stored.vocab_size != config.vocab_size:
        model.resize_token_embeddings(config.vocab_size, mean_resizing=False)
    return model


def _as_multimodal(model: Any, config: Any) -> Any:
    """The same weights under the names that the adapter targets, with no vision tower."""
    from transformers import AutoModelForImageTextToText

    with torch.device("meta"):
        whole = AutoModelForImageTextToText.from_config(config)
    for name in dict(whole.model.named_children()):
        delattr(whole.model, name)
    whole.model.language_model, whole.lm_head = model.model, model.lm_head
    return whole


def _require_match(missing: Any, unknown: Any) -> None:
    for kind, names in ("unknown", unknown), ("missing", missing):
        if names:
            raise WeightError(f"{len(names)} {kind} tensors, such as {min(names)}")
