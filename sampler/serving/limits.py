"""What one call may ask for. Checked on the message alone, before anything is built from it."""

import math
from collections.abc import AsyncIterator
from dataclasses import dataclass

from sampler_protos.codec import max_new_tokens, samples
from sampler_protos.errors import invalid
from sampler_protos.v1 import sampler_pb2 as pb

MAX_PROMPTS = 65_536
"""Per call; also sequences per Score call."""
MAX_SAMPLES = 4_096
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_BYTES = 256
MAX_STOP_TOKEN_IDS = 4_096
MAX_CHAT_MESSAGES = 4_096
MAX_SCORE_BYTES = 2**31
MAX_OPEN_CALLS = 16_384
TEXT_BYTES_PER_TOKEN = 32
"""Text longer than this many bytes per token of the model's context is refused untokenized."""


@dataclass(frozen=True, kw_only=True)
class QueueLimits:
    """What all calls together may hold."""

    max_queued_rollouts: int = 2**18
    max_queued_tokens: int = 2**30
    max_unread_bytes: int = 2**32
    reader_patience: float = 10.0
    """Seconds for which results may lie unread even beyond `max_unread_bytes`."""


def at_most(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise invalid(f"{count} {what} is over the limit of {limit}")


def check_generate(request: pb.GenerateRequest, max_model_len: int) -> list[int]:
    """Returns, for each prompt, about how many tokens one of its rollouts can grow to."""
    at_most("prompts in one call", len(request.prompts), MAX_PROMPTS)
    at_most("samples per prompt", samples(request), MAX_SAMPLES)
    if samples(request) == 0:
        raise invalid("n must be at least 1")
    at_most("stop token ids", len(request.stop_token_ids), MAX_STOP_TOKEN_IDS)
    at_most("stop strings", len(request.stop), MAX_STOP_STRINGS)
    for string in request.stop:
        at_most("bytes in a stop string", len(string.encode()), MAX_STOP_STRING_BYTES)
        # Half a character decodes as U+FFFD.
        if not string or "\ufffd" in string:
            raise invalid("a stop string cannot be empty or hold the replacement character U+FFFD")
    sizes = []
    for index, prompt in enumerate(request.prompts):
        length = _check_prompt(prompt, f"prompt {index}: ", max_model_len)
        sizes.append(min(length + max_new_tokens(request, prompt), max_model_len))
    return sizes


async def read_scores(
    requests: AsyncIterator[pb.ScoreRequest], max_model_len: int
) -> tuple[list[pb.ScoreRequest], list[int]]:
    """A Score call's messages and their lengths. It is refused as soon as it is over a limit."""
    messages: list[pb.ScoreRequest] = []
    sizes, nbytes = [], 0
    async for message in requests:
        sizes.append(check_score(message, len(messages), max_model_len))
        nbytes += message.ByteSize()
        at_most("bytes in one call", nbytes, MAX_SCORE_BYTES)
        messages.append(message)
    return messages, sizes


def check_score(request: pb.ScoreRequest, index: int, max_model_len: int) -> int:
    """Returns the length of a call's sequence number `index`."""
    at_most("sequences in one call", index + 1, MAX_PROMPTS)
    length = len(request.token_ids) // 4
    if length > max_model_len:
        raise invalid(f"sequence {index}: {length} tokens is over --max-model-len {max_model_len}")
    return length


def _check_prompt(prompt: pb.Prompt, where: str, max_model_len: int) -> int:
    if prompt.first_sample >= 2**31 - MAX_SAMPLES:
        raise invalid(f"{where}first_sample {prompt.first_sample} is too large")
    if prompt.WhichOneof("content") in ("token_ids", None):
        length = len(prompt.token_ids) // 4
        if length >= max_model_len:
            raise invalid(
                f"{where}{length} tokens leave no room to generate within "
                f"--max-model-len {max_model_len}"
            )
        return length
    if len(prompt.chat.messages) > MAX_CHAT_MESSAGES:
        raise invalid(f"{where}a chat may have at most {MAX_CHAT_MESSAGES} messages")
    size = prompt.ByteSize()
    if size > max_model_len * TEXT_BYTES_PER_TOKEN:
        raise invalid(f"{where}{size} bytes of text cannot fit --max-model-len {max_model_len}")
    return math.ceil(size / 4)
