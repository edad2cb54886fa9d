"""A model's shape with fewer layers, for a card that cannot hold them all."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def keep_layers(config: dict[str, Any], layers: int | None) -> None:
    config["num_hidden_layers"] = layers = layers or config["num_hidden_layers"]
    if config.get("layer_types"):
        config["layer_types"] = config["layer_types"][:layers]


def shape_name(model: Path, layers: int | None) -> str:
    return model.resolve().name + (f", {layers} layers" if layers else "")


@contextmanager
def shortened(model: Path, layers: int | None) -> Iterator[str]:
    """A folder with the config of `model`, cut to `layers` if that is given."""
    config = json.loads((model / "config.json").read_text())
    keep_layers(config, layers)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder
