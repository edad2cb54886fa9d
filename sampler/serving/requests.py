"""Messages to the engine's requests. Their limits have been checked already."""

import hashlib
import secrets
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from sampler.scheduling.requests import GroupRequest, Sampling, ScoreRequest
from sampler.serving.text import Tokenizer
from sampler_protos import codec
from sampler_protos.errors import SamplerError, invalid
from sampler_protos.v1 import sampler_pb2 as pb


def prompt_seed(seed: int, index: int) -> int:
    """63 bits, so that it fits the signed integers of tensors and tables."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, index), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def group_requests(
    request: pb.GenerateRequest,
    tokenizer: Tokenizer | None,
    eos_token_ids: frozenset[int],
    vocab_size: int,
    max_model_len: int,
) -> list[GroupRequest]:
    if request.stop and tokenizer is None:
        raise invalid("stop strings need a tokenizer, and this model has none; use stop_token_ids")
    stop_token_ids = frozenset(request.stop_token_ids)
    if (largest := max(stop_token_ids, default=0)) >= vocab_size:
        raise invalid(f"stop token id {largest} is outside the vocabulary of {vocab_size}")
    if not request.ignore_eos:
        stop_token_ids |= eos_token_ids
    seed = request.seed if request.HasField("seed") else secrets.randbits(64)
    groups = []
    for index, prompt in enumerate(request.prompts):
        with _naming(f"prompt {index}"):
            ids = _token_ids(prompt, tokenizer)
            if prompt.resumed_tokens and prompt.resumed_tokens >= len(ids):
                raise invalid(f"{prompt.resumed_tokens} of its {len(ids)} tokens cannot be resumed")
        sampling = prompt.sampling if prompt.HasField("sampling") else request.sampling
        groups.append(
            GroupRequest(
                prompt=ids,
                seed=prompt.seed if prompt.HasField("seed") else prompt_seed(seed, index),
                n=codec.samples(request),
                first_sample=prompt.first_sample,
                max_new_tokens=min(codec.max_new_tokens(request, prompt), max_model_len),
                sampling=Sampling(
                    temperature=sampling.temperature if sampling.HasField("temperature") else 1.0,
                    top_p=sampling.top_p if sampling.HasField("top_p") else 1.0,
                    top_k=min(sampling.top_k, vocab_size),
                ),
                stop_token_ids=stop_token_ids,
                routes=request.routes,
            )
        )
    return groups


def score_requests(messages: Sequence[pb.ScoreRequest]) -> list[ScoreRequest]:
    requests = []
    for index, message in enumerate(messages):
        with _naming(f"sequence {index}"):
            routes = None
            if message.HasField("route_shape") or message.routes:
                routes = codec.view_routes(message.route_shape, message.routes).astype(np.int16)
            tokens = codec.unpack_ids(message.token_ids)
        # Unset and 0 both mean 1: greedy rollouts report temperature-1 values.
        temperature = message.temperature or 1.0
        requests.append(ScoreRequest(tokens=tokens, temperature=temperature, forced_routes=routes))
    return requests


def _token_ids(prompt: pb.Prompt, tokenizer: Tokenizer | None) -> list[int]:
    kind = prompt.WhichOneof("content")
    if kind in ("token_ids", None):
        return codec.unpack_ids(prompt.token_ids)
    if tokenizer is None:
        raise invalid(f"this model has no tokenizer, so it takes token ids, not {kind}")
    return tokenizer.encode(prompt.text) if kind == "text" else tokenizer.encode_chat(prompt.chat)


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except SamplerError as error:
        raise SamplerError(error.code, f"{what}: {error.message}") from None
