"""From a model's name to a folder with its files. Imports no torch, so that a typo fails fast."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from sampler.errors import StartupError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")

log = logging.getLogger(__name__)


def hub_name(model: str) -> str | None:
    """None for a folder. Refuses what can be neither."""
    try:
        if Path(model).is_dir():
            return None
        is_file = Path(model).exists()
    except OSError as error:
        raise StartupError(f"{model}: {error.strerror}") from error
    if _HUB_NAME.fullmatch(model) and not is_file:
        return model
    hint = "; this is a file, and a model is the folder with its config.json" if is_file else ""
    raise StartupError(f"{model}: no such folder{hint}")


def fetch_small_files(name: str) -> Path:
    """The folder of the model's snapshot in the hub's cache, with its config and tokenizer."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        return Path(snapshot_download(name, allow_patterns=_SMALL_FILES))
    except Exception as error:  # The hub's errors share no base class across its versions.
        reason = _first_line(error)
        # transformers caches only the files that it reads, and those are all that we need.
        config = None
        with suppress(ValueError):  # The name is not a valid one.
            config = try_to_load_from_cache(name, "config.json")
        if not isinstance(config, str):
            raise StartupError(
                f"{name}: no such folder, and the hub gave no such model: {reason}"
            ) from error
    log.warning("Using the cached files of %s: %s", name, reason)
    return Path(config).parent


def fetch_files(name: str, folder: Path, files: list[str]) -> None:
    """Adds to a snapshot those of `files` that it lacks."""
    from huggingface_hub import snapshot_download

    if missing := [file for file in files if not (folder / file).exists()]:
        try:
            snapshot_download(name, allow_patterns=missing, revision=folder.name)
        except Exception as error:
            reason = _first_line(error)
            raise StartupError(f"cannot download {missing[0]} of {name}: {reason}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
