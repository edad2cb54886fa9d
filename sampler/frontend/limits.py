"""What one call may ask for. A call that could never run is refused before any of it starts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sampler.api import EngineInfo, GroupRequest, ScoreRequest
from sampler.errors import InvalidRequestError
from sampler.frontend.calls import Content, GenerateCall, Prompt

MAX_PROMPTS = 65_536
"""Per call; also sequences per Score call."""
MAX_SAMPLES = 4_096
MAX_TOP_LOGPROBS = 128
"""As in sampler_kernels.operands, which needs torch."""
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_BYTES = 256
MAX_STOP_TOKEN_IDS = 4_096
MAX_CHAT_MESSAGES = 4_096
MAX_CHAT_MESSAGES_PER_CALL = 2**21
MAX_OPEN_CALLS = 16_384
MAX_CALL_ID_BYTES = 64
TEXT_BYTES_PER_TOKEN = 32
"""Text longer than this many bytes per token of the model's context is refused untokenized."""
_PROMPT_SETTINGS_BYTES = 64
BYTES_PER_TOKEN, BYTES_PER_SAMPLE = 48, 2000
"""About what a waiting request takes in host memory."""
BYTES_PER_TOP_LOGPROB = 8
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-6, 1e6
"""Beyond these, tempered logits leave the range of float32."""


@dataclass(frozen=True, kw_only=True)
class QueueLimits:
    """What all calls together may hold."""

    max_queued_rollouts: int = 2**18
    max_queued_tokens: int = 2**30
    max_queued_bytes: int | None = None
    """Host memory for requests; by default about a quarter of what is free after loading."""
    max_unread_bytes: int = 2**32
    reader_patience: float = 10.0
    """Seconds for which results may lie unread even beyond `max_unread_bytes`."""


def require(holds: object, problem: str) -> None:
    if not holds:
        raise InvalidRequestError(problem)


def at_most(what: str, count: int, limit: int) -> None:
    require(count <= limit, f"{count} {what} is over the limit of {limit}")


@contextmanager
def naming(what: str, refusal: type[Exception] = InvalidRequestError) -> Iterator[None]:
    """Says which prompt or sequence a refusal is about."""
    try:
        yield
    except (InvalidRequestError, refusal) as error:
        raise InvalidRequestError(f"{what}: {error.args[-1]}") from None


def check_call(call: GenerateCall, info: EngineInfo) -> list[int]:
    """The checks that need no tokenizing. Returns about how many tokens each prompt has."""
    check_call_id(call.call_id)
    at_most("stop token ids", len(call.stop_token_ids), MAX_STOP_TOKEN_IDS)
    if (largest := max(call.stop_token_ids, default=0)) >= info.vocab_size:
        raise InvalidRequestError(
            f"stop token id {largest} is outside the vocabulary of {info.vocab_size}"
        )
    at_most("stop strings", len(call.stop), MAX_STOP_STRINGS)
    for string in call.stop:
        at_most("bytes in a stop string", len(string.encode()), MAX_STOP_STRING_BYTES)
        require(
            string and "\ufffd" not in string,  # Half a character decodes as U+FFFD.
            "a stop string cannot be empty or hold the replacement character U+FFFD",
        )
    lengths = []
    for index, prompt in enumerate(call.prompts):
        with naming(f"prompt {index}"):
            require(prompt.n >= 1, "n must be at least 1")
            at_most("samples per prompt", prompt.n, MAX_SAMPLES)
            check_top_logprobs(prompt.sampling.top_logprobs)
            lengths.append(_estimate_length(prompt, info.max_model_len))
    return lengths


def check_call_id(call_id: str) -> None:
    at_most("bytes in a call_id", len(call_id.encode()), MAX_CALL_ID_BYTES)


def check_top_logprobs(k: int) -> None:
    at_most("top_logprobs", k, MAX_TOP_LOGPROBS)


def check_group(request: GroupRequest, ids: NDArray[np.int32], info: EngineInfo) -> None:
    """`ids` is the request's prompt as an array, which is quicker to search."""
    length, sampling = len(ids), request.sampling
    check_room(length, info.max_model_len)
    require(request.first_sample < 2**31 - MAX_SAMPLES, "first_sample is too large")
    require(0 < sampling.top_p <= 1, f"top_p {sampling.top_p} is not in (0, 1]")
    longest = min(length + request.max_new_tokens, info.max_model_len)
    _check_sequence(ids, longest, sampling.temperature, info)


def max_prompt_bytes(max_model_len: int) -> int:
    return max_model_len * TEXT_BYTES_PER_TOKEN + _PROMPT_SETTINGS_BYTES


def check_prompt_size(size: int, max_model_len: int) -> None:
    require(
        size <= max_prompt_bytes(max_model_len),
        f"{size} bytes of text or token ids cannot fit --max-model-len {max_model_len}",
    )


def check_score_length(length: int, max_model_len: int) -> None:
    require(length <= max_model_len, f"{length} tokens is over --max-model-len {max_model_len}")


def check_score(request: ScoreRequest, info: EngineInfo) -> None:
    length, routes = len(request.tokens), request.forced_routes
    _check_sequence(np.array(request.tokens, np.int32), length, request.temperature, info)
    require(request.start <= length, f"start {request.start} is beyond its {length} tokens")
    if routes is None:
        return
    shape = length - 1, info.moe_layers, info.top_k
    require(routes.shape == shape, f"its routes have shape {routes.shape}, not {shape}")
    given = np.sort(routes[(routes != -1).any(-1)])
    require(
        not given.size or 0 <= given.min() <= given.max() < info.num_experts,
        f"a token's routes must be all -1, or all from 0 to {info.num_experts - 1}",
    )
    repeats = (given[:, 1:] == given[:, :-1]).any()
    require(not repeats, "its routes name the same expert twice for one token")


def _estimate_length(prompt: Prompt, max_model_len: int) -> int:
    length = _estimate_tokens(prompt.content)
    if prompt.next_turn:
        require(isinstance(prompt.content, np.ndarray), "next_turn must follow token ids")
        return length + _estimate_tokens(prompt.next_turn.given)
    if isinstance(prompt.content, np.ndarray):
        check_room(length, max_model_len)
    return length


def _estimate_tokens(content: Content | None) -> int:
    if content is None:
        return 0
    if isinstance(content, np.ndarray):
        return len(content)
    texts = [content] if isinstance(content, str) else content.texts
    return math.ceil(sum(len(text.encode()) for text in texts) / 4)


def check_room(length: int, max_model_len: int) -> None:
    require(
        length < max_model_len,
        f"{length} tokens leave no room to generate within --max-model-len {max_model_len}",
    )


def _check_sequence(
    tokens: NDArray[np.int32], longest: int, temperature: float, info: EngineInfo
) -> None:
    require(len(tokens), "it is empty")
    for token in (int(tokens.min()), int(tokens.max())):
        require(
            0 <= token < info.vocab_size,
            f"token id {token} is outside the vocabulary of {info.vocab_size}",
        )
    require(
        temperature == 0 or MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE,
        f"temperature {temperature} is neither 0 nor from 1e-6 to 1e6",
    )
    require(
        longest - 1 <= info.kv_tokens,
        f"it may reach {longest} tokens, but the KV pool holds {info.kv_tokens}; "
        "ask for fewer, or raise --kv-tokens",
    )
