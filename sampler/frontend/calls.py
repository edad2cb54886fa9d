"""A call to generate as the client made it, before tokenizing. sampler.proto has the details."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sampler.api import Sampling
from sampler.frontend.tokenizer import ChatMessage


@dataclass(frozen=True, kw_only=True)
class Prompt:
    content: NDArray[np.int32] | str | list[ChatMessage]
    seed: int
    max_new_tokens: int
    sampling: Sampling
    first_sample: int
    resumed_tokens: int


@dataclass(frozen=True, kw_only=True)
class GenerateCall:
    prompts: list[Prompt]
    n: int
    stop: Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    routes: bool
    owner: str
