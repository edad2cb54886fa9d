"""Requests to plain data. Counts are checked first, so that a huge message is never unpacked."""

import hashlib
import secrets
import struct
from collections.abc import AsyncIterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sampler.api import Sampling, ScoreRequest
from sampler.frontend import limits
from sampler.frontend.calls import GenerateCall, Prompt
from sampler.frontend.tokenizer import ChatMessage
from sampler.serving.handlers import parse
from sampler_protos import codec
from sampler_protos.errors import SamplerError
from sampler_protos.v1 import sampler_pb2 as pb


def prompt_seed(seed: int, index: int) -> int:
    """63 bits, so that it fits the signed integers of tensors and tables."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, index), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generate_call(request: pb.GenerateRequest) -> GenerateCall:
    limits.at_most("prompts in one call", len(request.prompts), limits.MAX_PROMPTS)
    seed = request.seed if request.HasField("seed") else secrets.randbits(64)
    prompts = []
    for index, prompt in enumerate(request.prompts):
        with limits.naming(f"prompt {index}", SamplerError):
            content = _content(prompt)
        prompts.append(
            Prompt(
                content=content,
                seed=prompt.seed if prompt.HasField("seed") else prompt_seed(seed, index),
                max_new_tokens=codec.max_new_tokens(request, prompt),
                sampling=Sampling(**codec.sampling(request, prompt)),
                first_sample=prompt.first_sample,
                resumed_tokens=prompt.resumed_tokens,
            )
        )
    return GenerateCall(
        prompts=prompts,
        n=codec.samples(request),
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        routes=request.routes,
    )


async def read_scores(stream: AsyncIterator[bytes], max_model_len: int) -> list[pb.ScoreRequest]:
    """A Score call's messages. It is refused as soon as it is over a limit."""
    messages: list[pb.ScoreRequest] = []
    nbytes = 0
    async for data in stream:
        message, nbytes = parse(pb.ScoreRequest, data), nbytes + len(data)
        with limits.naming(f"sequence {len(messages)}"):
            limits.check_score_length(len(message.token_ids) // 4, max_model_len)
        messages.append(message)
        limits.at_most("sequences in one call", len(messages), limits.MAX_PROMPTS)
        limits.at_most("bytes in one call", nbytes, limits.MAX_SCORE_BYTES)
    return messages


def score_requests(messages: Sequence[pb.ScoreRequest]) -> list[ScoreRequest]:
    requests = []
    for index, message in enumerate(messages):
        with limits.naming(f"sequence {index}", SamplerError):
            routes = None
            if message.HasField("route_shape") or message.routes:
                routes = codec.view_routes(message.route_shape, message.routes).astype(np.int16)
            tokens = codec.view_ids(message.token_ids).tolist()
        # Unset and 0 both mean 1: greedy rollouts report temperature-1 values.
        temperature = message.temperature or 1.0
        requests.append(ScoreRequest(tokens=tokens, temperature=temperature, forced_routes=routes))
    return requests


def _content(prompt: pb.Prompt) -> NDArray[np.int32] | str | list[ChatMessage]:
    match prompt.WhichOneof("content"):
        case "text":
            return prompt.text
        case "chat":
            messages = prompt.chat.messages
            limits.at_most("messages in a chat", len(messages), limits.MAX_CHAT_MESSAGES)
            return [
                ChatMessage(m.role, m.content if m.HasField("content") else None, m.extra_json)
                for m in messages
            ]
    return codec.view_ids(prompt.token_ids)
