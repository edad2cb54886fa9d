"""Joins a partial rollout with its continuation, for a client's `resume` and for a fleet."""

from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

Record = TypeVar("Record", bound=Any)


def join_partial(start: Record, rest: Record) -> Record:
    """`rest` was generated with `start`'s tokens appended to the prompt.

    Both are a client's `Rollout` or an engine's `Completion`. What `start` has recorded stands,
    even if other weights have since routed those tokens otherwise.
    """
    fields = {"finish_reason": rest.finish_reason, "error": rest.error}
    for name in ("token_ids", "logprobs", "versions", "support_sizes"):
        parts = [part for each in (start, rest) if (part := getattr(each, name)) is not None]
        if parts:
            fields[name] = (
                list(chain(*parts)) if isinstance(parts[0], list) else np.concatenate(parts)
            )
    if start.routes is not None and len(start.token_ids):
        new_rows = rest.routes[len(rest.routes) - len(rest.token_ids) :]
        fields["routes"] = np.concatenate([start.routes, new_rows])
    elif start.routes is not None:  # Its prompt was never routed.
        fields["routes"] = rest.routes
    return replace(start, **fields)
