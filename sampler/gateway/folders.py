"""Reads a checkpoint or an adapter that a client names, and nothing outside `--weights-root`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sampler.errors import InvalidRequestError, StartupError
from sampler.model import adapters
from sampler.model.checkpoint import Checkpoint
from sampler.model.weight_files import (
    INDEX,
    SAFETENSORS,
    language_model_tensors,
    read_json,
    weight_file_names,
)
from sampler_specs.computation import differences
from trainer_bridge.sync.adapters import Adapter


def read_weights(path: str, root: Path, served: Mapping[str, str]) -> dict[str, Tensor]:
    """Mapped, not copied. A config.json is optional, and must describe the `served` computation."""
    with _reading(path, root) as folder:
        for name in "config.json", "generation_config.json", INDEX:
            _within(root, folder / name)
        if (folder / adapters.CONFIG).exists():  # Its base could be anywhere.
            raise InvalidRequestError(
                f"{path} holds an adapter; use /load_lora_adapter, or save the merged model instead"
            )
        prefix = _check_config(folder, served) if (folder / "config.json").exists() else ""
        files = []
        for name in weight_file_names(folder) or [SAFETENSORS]:
            if not (file := _within(root, folder / name)).is_file():
                raise InvalidRequestError(f"{path} has no {name}; weights must be safetensors")
            files.append(load_file(file))
        return language_model_tensors(files, prefix)


def read_adapter(path: str, root: Path) -> Adapter:
    with _reading(path, root) as folder:
        config, weights = (
            _within(root, folder / n) for n in (adapters.CONFIG, adapters.WEIGHTS[0])
        )
        if not (config.is_file() and weights.is_file()):
            raise InvalidRequestError(
                f"{path} needs {adapters.CONFIG} and {adapters.WEIGHTS[0]}; PEFT saves an "
                "adapter that is not called 'default' in a subfolder"
            )
        if (folder / adapters.UNFROZEN).exists():
            raise InvalidRequestError(
                f"{path} also holds trained base weights, in {adapters.UNFROZEN}; "
                "save the merged model, and load that"
            )
        return Adapter(read_json(config), load_file(weights))


@contextmanager
def _reading(path: str, root: Path) -> Iterator[Path]:
    try:
        if not (folder := _within(root, Path(path))).is_dir():
            raise InvalidRequestError(f"{path}: no such folder")
        yield folder
    except (OSError, ValueError, RuntimeError, SafetensorError, StartupError) as error:
        raise InvalidRequestError(f"cannot read {path}: {error}") from None


def _within(root: Path, path: Path) -> Path:
    if not (resolved := path.resolve()).is_relative_to(root.resolve()):
        raise InvalidRequestError(
            f"{path} is outside --weights-root {root}, once links are resolved"
        )
    return resolved


def _check_config(folder: Path, served: Mapping[str, str]) -> str:
    """Returns the prefix of the language model's tensors."""
    checkpoint = Checkpoint(str(folder))
    if found := differences(checkpoint.config, served):
        raise InvalidRequestError(
            f"the model in {folder} does not compute what the sampler does: {'; '.join(found)}"
        )
    return checkpoint.prefix
