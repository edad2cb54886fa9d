"""What rank 0 tells the others: a name, JSON arguments and arrays, framed by safetensors."""

import json
import zlib
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from sampler.scheduling.plan import StepPlan, StepResult


def encode(name: str, **arguments: Any) -> bytes:
    arrays = {
        key: np.ascontiguousarray(value)
        for key, value in arguments.items()
        if isinstance(value, np.ndarray)
    }
    text = json.dumps([name, {key: arguments[key] for key in arguments.keys() - arrays.keys()}])
    return save(arrays | {"json": np.frombuffer(text.encode(), np.uint8)})


def decode(message: bytes) -> tuple[str, dict[str, Any]]:
    arrays = load(message)
    name, arguments = json.loads(arrays.pop("json").tobytes())
    return name, arguments | arrays


def plan_fields(plan: StepPlan) -> dict[str, Any]:
    forced = {f"forced{row}": routes for row, routes in plan.forced_routes}
    return vars(plan) | forced | {"forced_routes": [row for row, _ in plan.forced_routes]}


def plan_from(fields: dict[str, Any]) -> StepPlan:
    forced = [(row, fields.pop(f"forced{row}")) for row in fields.pop("forced_routes")]
    return StepPlan(forced_routes=forced, **fields)


def digest(result: StepResult) -> int:
    """Each rank routes and draws for itself. Comparing these shows that they all agree."""
    return zlib.crc32(result.routes.data, zlib.crc32(result.tokens.data))
