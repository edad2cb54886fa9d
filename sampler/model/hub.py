"""From a model's name to a folder with its files. Imports no torch, so that a typo fails fast."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sampler.errors import StartupError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_CONFIGS = ("config.json", "adapter_config.json")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Folder:
    path: Path
    hub_name: str | None
    """Set for a snapshot in the hub's cache, to which files are added as they are needed."""

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads those that the hub has and the snapshot lacks."""
        from huggingface_hub import snapshot_download

        if self.hub_name and (missing := [f for f in files if not (self.path / f).exists()]):
            try:
                snapshot_download(self.hub_name, allow_patterns=missing, revision=self.path.name)
            except Exception as error:
                raise StartupError(
                    f"cannot download {missing[0]} of {self.hub_name}: {_first_line(error)}"
                ) from error

    def fetch_first(self, alternatives: Sequence[str]) -> None:
        """Downloads the first that the hub has, unless the snapshot has one already."""
        for name in alternatives:
            if not any((self.path / other).exists() for other in alternatives):
                self.fetch([name])


def locate(model: str, revision: str | None = None) -> Folder:
    name = hub_name(model)
    return Folder(_fetch_small_files(name, revision) if name else Path(model), name)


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


def _fetch_small_files(name: str, revision: str | None) -> Path:
    """The folder of the model's snapshot in the hub's cache, with its config and tokenizer."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        return Path(snapshot_download(name, allow_patterns=_SMALL_FILES, revision=revision))
    except Exception as error:  # The hub's errors share no base class across its versions.
        reason = _first_line(error)
        # transformers caches only the files that it reads, and those are all that we need.
        config = None
        with suppress(ValueError):  # The name is not a valid one.
            found = (try_to_load_from_cache(name, file, revision=revision) for file in _CONFIGS)
            config = next((path for path in found if isinstance(path, str)), None)
        if config is None:
            raise StartupError(
                f"{name}: no such folder, and the hub gave no such model: {reason}"
            ) from error
    log.warning("Using the cached files of %s: %s", name, reason)
    return Path(config).parent


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
