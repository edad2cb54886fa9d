"""A call to generate as the client made it, before tokenizing. sampler.proto has the details."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sampler.api import Sampling
from sampler.frontend.chat import Chat

Content = NDArray[np.int32] | str | Chat


@dataclass(frozen=True, kw_only=True)
class NextTurn:
    given: Content | None
    """None if it was too large to read, and so cannot fit the model's context."""


@dataclass(frozen=True, kw_only=True)
class Prompt:
    content: Content
    next_turn: NextTurn | None
    n: int
    seed: int
    max_new_tokens: int
    sampling: Sampling
    first_sample: int
    resumed_tokens: int
    routes_from: int
    adapter: str | None


@dataclass(frozen=True, kw_only=True)
class GenerateCall:
    prompts: list[Prompt]
    stop: Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    routes: bool
    owner: str
    call_id: str
    stream_tokens: bool
