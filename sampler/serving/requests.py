"""Requests to plain data. Sizes are checked first, so that a huge message is never unpacked."""

import hashlib
import itertools
import secrets
import struct
from collections.abc import AsyncIterator

import numpy as np
from numpy.typing import NDArray

from sampler.api import Sampling, ScoreRequest
from sampler.frontend import limits
from sampler.frontend.calls import GenerateCall, Prompt
from sampler.frontend.tokenizer import ChatMessage
from sampler.serving.handlers import parse
from sampler.serving.wire import split_field
from sampler_protos import codec
from sampler_protos.errors import SamplerError
from sampler_protos.v1 import sampler_pb2 as pb


def prompt_seed(seed: int, index: int) -> int:
    """63 bits, so that it fits the signed integers of tensors and tables."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, index), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generate_call(data: bytes | None, max_model_len: int) -> tuple[GenerateCall, bool]:
    """Also returns `reuse_prompts`. Prompts are parsed one by one, each once its size is known."""
    settings, parts = split_field(data, 1, "prompts in one call", limits.MAX_PROMPTS)
    request = parse(pb.GenerateRequest, settings)
    seed = request.seed if request.HasField("seed") else secrets.randbits(64)
    prompts, messages = [], 0
    for index, part in enumerate(parts):
        with limits.naming(f"prompt {index}", SamplerError):
            limits.check_prompt_size(len(part), max_model_len)
            prompt = parse(pb.Prompt, part)
            content = _content(prompt)
        messages += len(prompt.chat.messages)
        limits.at_most("chat messages in one call", messages, limits.MAX_CHAT_MESSAGES_PER_CALL)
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
    call = GenerateCall(
        prompts=prompts,
        n=codec.samples(request),
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        routes=request.routes,
        owner=request.owner,
    )
    return call, request.reuse_prompts


async def score_requests(
    stream: AsyncIterator[bytes], max_model_len: int
) -> AsyncIterator[tuple[ScoreRequest, str]]:
    indices = itertools.count()
    async for data in stream:
        message, routes = parse(pb.ScoreRequest, data), None
        with limits.naming(f"sequence {next(indices)}", SamplerError):
            tokens = codec.view_ids(message.token_ids)
            limits.check_score_length(len(tokens), max_model_len)
            if message.HasField("route_shape") or message.routes:
                routes = codec.view_routes(message.route_shape, message.routes).astype(np.int16)
        # Unset and 0 both mean 1: greedy rollouts report temperature-1 values.
        temperature = message.temperature or 1.0
        request = ScoreRequest(
            tokens=tokens.tolist(), temperature=temperature, forced_routes=routes
        )
        yield request, message.owner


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
