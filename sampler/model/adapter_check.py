"""Decides whether a PEFT adapter can be served unmerged, from its config and tensor shapes."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sampler.errors import WeightError
from sampler_specs.spec import ModelSpec
from sampler_specs.wrappers import plain_name

Shapes = Mapping[str, Sequence[int]]

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_BEYOND_LORA = (
    "use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication",
    "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config",
    "monteclora_config", "velora_config",
)  # fmt: skip
"""Settings that add more to a model than low-rank terms."""
_INITS_THAT_CHANGE_THE_BASE = "pissa", "olora", "corda", "astra", "loftq", "lora_ga"


@dataclass(frozen=True)
class AdapterRoom:
    count: int
    rank: int
    """The largest, for any one layer or expert."""
    experts: bool
    """Whether stacked experts have room too."""


class AdaptedWeight(NamedTuple):
    name: str
    """transformers' name for the weight."""
    lora_a: str
    lora_b: str
    """The names of its factors among the adapter's tensors."""
    scale: float


def check_adapter(
    spec: ModelSpec, room: AdapterRoom, targets: Shapes, config: Mapping[str, Any], shapes: Shapes
) -> list[AdaptedWeight]:
    """`targets` has [outputs, inputs] of each linear weight, after [experts] for a stack."""
    _check_settings(config)
    factors: dict[str, dict[str, str]] = {}
    for name in shapes:
        if plain_name(name).startswith(spec.names.unused):
            continue
        if not (match := _FACTOR.fullmatch(name)):
            raise _needs_merging(f"the tensor {name[:200]}")
        factors.setdefault(match[1], {})[match[2]] = name
    adapted: dict[str, AdaptedWeight] = {}
    for wrapper, pair in factors.items():
        if len(pair) < 2:
            raise WeightError(f"the adapter has only one of lora_A and lora_B for {wrapper[:200]}")
        module = wrapper.removeprefix("base_model.model.").replace(".base_layer", "")
        key, rank = _target(spec, targets, module, shapes[pair["A"]], shapes[pair["B"]])
        if (name := plain_name(key)) in adapted:
            raise WeightError(f"the adapter has two pairs of factors for {name}")
        if len(targets[name]) == 3 and not room.experts:
            raise WeightError(
                f"the adapter does not fit: it changes {name}, and the sampler was started "
                "without --adapter-experts"
            )
        if rank > room.rank:
            raise WeightError(
                f"the adapter does not fit: it has rank {rank} on {name}, and the sampler was "
                f"started with --max-adapter-rank {room.rank}"
            )
        scale = _scale(config, key.removesuffix(".weight"), rank)
        adapted[name] = AdaptedWeight(name, pair["A"], pair["B"], scale)
    if not adapted:
        raise WeightError("the adapter has no LoRA factors for the language model")
    return list(adapted.values())


def _needs_merging(cause: str) -> WeightError:
    return WeightError(f"an adapter with {cause} cannot be served unmerged: use sync_weights")


def _check_settings(config: Mapping[str, Any]) -> None:
    kind = config.get("peft_type")
    if kind != "LORA":
        raise _needs_merging(f"peft_type {kind}")
    for name in _BEYOND_LORA:
        if config.get(name):
            raise _needs_merging(name)
    if config.get("bias", "none") != "none":
        raise _needs_merging(f"bias={config['bias']!r}")
    if str(init := config.get("init_lora_weights")).lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise _needs_merging(f"init_lora_weights={init!r}, which changes the base weights,")


def _target(
    spec: ModelSpec, targets: Shapes, module: str, a: Sequence[int], b: Sequence[int]
) -> tuple[str, int]:
    """The module's weight that factors of these shapes change, and their rank.

    PEFT names the factors of both expert stacks after their module, so only shapes tell which.
    """
    stacks = (names[0].rpartition(".")[2] for names in (spec.names.gate_up, spec.names.down))
    keys = [f"{module}.{attribute}" for attribute in ("weight", *stacks)]
    if not (keys := [key for key in keys if plain_name(key) in targets]):
        if (layer := re.match(r"model\.layers\.(\d+)", plain_name(module))) and (
            int(layer[1]) >= spec.layers
        ):
            raise WeightError(f"the adapter changes {module[:200]}, which this model lacks")
        raise _needs_merging(f"LoRA on {module[:200]}")
    for key in keys if len(a) == len(b) == 2 else ():
        *stacked, outputs, inputs = targets[plain_name(key)]
        if stacked and spec.swapped_expert_lora:
            outputs, inputs = inputs, outputs
        rank, rest = divmod(a[0], math.prod(stacked))
        if rank and not rest and (a[1], *b) == (inputs, outputs, a[0]):
            return key, rank
    raise WeightError(
        f"the adapter's factors for {module} are {list(a)} and {list(b)}, which do not match this "
        f"model's {' or '.join(str(list(targets[plain_name(key)])) for key in keys)}"
    )


def _scale(config: Mapping[str, Any], key: str, rank: int) -> float:
    """By PEFT's rules. `key` is the name that its patterns are matched against."""
    if (declared := _setting(config, "r", "rank_pattern", key)) != rank:
        raise WeightError(f"the adapter's config gives {key} rank {declared}, its tensors {rank}")
    alpha = _setting(config, "lora_alpha", "alpha_pattern", key)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _setting(config: Mapping[str, Any], name: str, patterns: str, key: str) -> float:
    try:
        overrides = (config.get(patterns) or {}).items()
        matches = (value for pattern, value in overrides if re.match(rf"(.*\.)?({pattern})$", key))
        value = next(matches, config.get(name))
    except (re.error, AttributeError) as error:
        raise WeightError(f"the adapter's {patterns} is invalid: {error}") from error
    if not (isinstance(value, int | float) and math.isfinite(value)):
        raise WeightError(f"the adapter's {name} for {key} must be a number, not {value!r}")
    return value
