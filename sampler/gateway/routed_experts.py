"""Routes as other engines give them: with a row for every layer, and in base64."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sampler.gateway.core import Core
from sampler.gateway.responses import Json
from trainer_bridge import Rollout


def has_routes(rollout: Rollout) -> bool:
    """A rollout that ended before its first token has had no prefill."""
    return rollout.routes is not None and bool(rollout.token_ids)


def as_int32(core: Core, rollout: Rollout) -> bytes:
    """SGLang's form."""
    return base64.b64encode(_all_layers(core, rollout, "<i4").data)


def as_npy(core: Core, rollout: Rollout) -> bytes:
    """vLLM's form."""
    np.save(file := io.BytesIO(), _all_layers(core, rollout, _narrowest(core)))
    return base64.b64encode(file.getbuffer())


def as_object(core: Core, rollout: Rollout, start: int) -> Json:
    """prime-rl's form. Its clients look for "data" as the first key, to skip parsing it."""
    routes = _all_layers(core, rollout, _narrowest(core))
    data = base64.b64encode(routes.data)
    return {"data": data, "shape": routes.shape, "start": start, "dtype": routes.dtype.name}


def _narrowest(core: Core) -> DTypeLike:
    return "u1" if core.info.num_experts <= 256 else "<u2"


def _all_layers(core: Core, rollout: Rollout, dtype: DTypeLike) -> NDArray[Any]:
    """[rows, layers, top_k], with zeros for the dense layers."""
    assert rollout.routes is not None
    rows, moe_layers, top_k = rollout.routes.shape
    if moe_layers == (layers := len(core.info.has_experts)):
        return rollout.routes.astype(dtype)
    routes = np.zeros((rows, layers, top_k), dtype)
    routes[:, np.flatnonzero(core.info.has_experts)] = rollout.routes
    return routes
