"""Refuses a model whose weights would mean something else in the sampler."""

import sys
from collections.abc import Mapping
from copy import copy
from typing import Any

from torch import nn

from sampler_protos.errors import invalid
from sampler_specs.computation import differences


def check_config(source: object, served: Mapping[str, str]) -> None:
    """`served` is `DescribeResponse.computation`, which older servers leave empty."""
    if not served or (config := _text_config(source)) is None:
        return
    if getattr(config, "quantization_config", None) is not None:
        config = copy(config)
        config.quantization_config = None  # Left by dequantizing. Each tensor's dtype is checked.
    try:
        found = differences(config, served)
    except (AttributeError, LookupError, TypeError, ArithmeticError) as error:
        found = [f"its {type(config).__name__} cannot be read ({error!r})"]
    if found:
        raise invalid(
            f"the model does not compute what the sampler does: {'; '.join(found)}. Serve a "
            "checkpoint with the model's config, or pass check_config=False if this is intended"
        )


def _text_config(source: object) -> Any:
    """That of the outermost transformers model within any wrappers, or None."""
    # Unless the trainer has imported this module, it can have no such config.
    configs = sys.modules.get("transformers.configuration_utils")
    if configs and isinstance(source, nn.Module):
        for module in source.modules():
            if isinstance(config := vars(module).get("config"), configs.PreTrainedConfig):
                return config.get_text_config()
    return None
