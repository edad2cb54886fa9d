"""Arrays to packed bytes and back, and results of any size to small messages and back."""

import hashlib
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

import grpc
import numpy as np
from numpy.typing import NDArray

from sampler_protos.errors import SamplerError, invalid
from sampler_protos.types import FinishReason, ReplicaStatus, Rollout, Score, Status, TokenDelta
from sampler_protos.v1 import sampler_pb2 as pb

# Text is measured in characters, of up to four bytes; even then a response stays under 4 MiB.
RESPONSE_BYTES = 1_000_000
# More than the scalars, tags and error text of a part can take.
_PART_BYTES = 2500

FINISH_REASONS: dict[FinishReason, pb.FinishReason.ValueType] = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "abort": pb.FINISH_REASON_ABORT,
    "error": pb.FINISH_REASON_ERROR,
}
FINISH_NAMES = {number: name for name, number in FINISH_REASONS.items()}
_ROUTE_TYPES = {1: "u1", 2: "<i2"}

Response = TypeVar("Response", pb.GenerateResponse, pb.ScoreResponse)
Part = TypeVar("Part", pb.Rollout, pb.Score)
Record = tuple[Mapping[str, Any], Mapping[str, bytes | str]]
"""The fields of one result: those that stay in its first part, and those that may be cut."""


def prompt_seed(seed: int, index: int) -> int:
    """63 bits, so that it fits the signed integers of tensors and tables."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, index), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def samples(request: pb.GenerateRequest, prompt: pb.Prompt) -> int:
    if prompt.HasField("n"):
        return prompt.n
    return request.n if request.HasField("n") else 1


def max_new_tokens(request: pb.GenerateRequest, prompt: pb.Prompt) -> int:
    if prompt.HasField("max_new_tokens"):
        return prompt.max_new_tokens
    return request.max_new_tokens if request.HasField("max_new_tokens") else 256


def top_logprobs(request: pb.GenerateRequest, prompt: pb.Prompt) -> int:
    return _own_sampling(request, prompt).top_logprobs


def _own_sampling(request: pb.GenerateRequest, prompt: pb.Prompt) -> pb.Sampling:
    return prompt.sampling if prompt.HasField("sampling") else request.sampling


def sampling(request: pb.GenerateRequest, prompt: pb.Prompt) -> dict[str, Any]:
    given = _own_sampling(request, prompt)
    return {
        "temperature": given.temperature if given.HasField("temperature") else 1.0,
        "top_p": given.top_p if given.HasField("top_p") else 1.0,
        "top_k": given.top_k,
    }


def pack(array: NDArray[Any], dtype: str) -> bytes:
    return array.astype(dtype, copy=False).tobytes()


def view_ids(data: bytes) -> NDArray[np.int32]:
    if len(data) % 4:
        raise invalid(f"token ids are int32, but {len(data)} bytes is not a multiple of 4")
    return np.frombuffer(data, "<i4")


def pack_routes(routes: NDArray[np.uint8 | np.int16]) -> tuple[pb.RouteShape, bytes]:
    # Read as unsigned, -1 is large too, so one pass tells whether a byte is enough.
    width = 1 if routes.itemsize == 1 or routes.view(np.uint16).max(initial=0) < 256 else 2
    rows, layers, top_k = routes.shape
    shape = pb.RouteShape(rows=rows, layers=layers, top_k=top_k, bytes_per_id=width)
    return shape, pack(routes, _ROUTE_TYPES[width])


def view_routes(shape: pb.RouteShape, data: bytes) -> NDArray[np.integer[Any]]:
    """A read-only view of `data`, in the type that it travelled in."""
    size = (shape.rows, shape.layers, shape.top_k)
    if shape.bytes_per_id not in _ROUTE_TYPES:
        raise invalid(f"routes take 1 or 2 bytes per id, not {shape.bytes_per_id}")
    expected = shape.rows * shape.layers * shape.top_k * shape.bytes_per_id
    if len(data) != expected or max(size) >= 2**30:
        raise invalid(f"routes of shape {list(size)} cannot take {len(data)} bytes")
    return np.frombuffer(data, _ROUTE_TYPES[shape.bytes_per_id]).reshape(size)


def responses(kind: Callable[[], Response], records: Iterable[Record]) -> Iterator[Response]:
    """Fills responses with records, cutting one into parts where a response is full."""
    response, room = kind(), RESPONSE_BYTES
    for scalars, arrays in records:
        if room < _PART_BYTES:
            yield response
            response, room = kind(), RESPONSE_BYTES
        part = response.parts.add(**scalars)
        room -= _PART_BYTES
        for name, data in arrays.items():
            start = 0
            while len(data) - start > room:
                setattr(part, name, data[start : start + room])
                part.more = True
                start += room
                yield response
                response, room = kind(), RESPONSE_BYTES
                part = response.parts.add()
            setattr(part, name, data[start:])
            room -= len(data) - start
    if response.parts:
        yield response


@dataclass(frozen=True)
class Joined(Generic[Part]):
    """The parts of one result."""

    parts: list[Part]

    def data(self, name: str) -> bytes:
        return b"".join([getattr(part, name) for part in self.parts])

    def array(self, name: str, dtype: str) -> NDArray[Any]:
        return np.frombuffer(self.data(name), dtype).copy()

    def routes(self) -> NDArray[np.integer[Any]]:
        return view_routes(self.parts[0].route_shape, self.data("routes"))

    def top(self, k: int) -> dict[str, Any]:
        """The fields that hold the `k` likeliest tokens, if any were asked for."""
        dtypes = {"top_token_ids": "<i4", "top_logprobs": "<f4"} if k else {}
        return {name: self.array(name, dtype).reshape(-1, k) for name, dtype in dtypes.items()}

    def has(self, name: Any) -> bool:
        return any(part.HasField(name) for part in self.parts)


def join(pending: list[Part], parts: Iterable[Part]) -> Iterator[Joined[Part]]:
    for part in parts:
        pending.append(part)
        if not part.more:
            yield Joined(pending.copy())
            pending.clear()


class RolloutReader:
    """Turns the responses of one Generate call into rollouts, whose arrays never overlap."""

    def __init__(
        self, request: pb.GenerateRequest, allocate: Callable[[int, int, int], NDArray[np.int16]]
    ) -> None:
        """`allocate` gives new memory for routes of so many rows, layers and experts a token."""
        self._request, self._allocate = request, allocate
        self._pending: list[pb.Rollout] = []
        self._prompts: dict[int, tuple[list[int], list[NDArray[Any]]]] = {}
        self._unread = [samples(request, prompt) for prompt in request.prompts]

    def read(self, response: pb.GenerateResponse) -> list[Rollout]:
        return [self._rollout(joined) for joined in join(self._pending, response.parts)]

    def _rollout(self, joined: Joined[pb.Rollout]) -> Rollout:
        head = joined.parts[0]
        index = head.prompt_index
        rows = [joined.routes()] if head.HasField("route_shape") else []
        token_ids = view_ids(joined.data("token_ids")).tolist()
        self._unread[index] -= 1
        if head.reuses_prompt:
            prompt_ids, prompt_rows = self._prompts[index]
            rows = prompt_rows + rows
        else:
            prompt_ids = view_ids(joined.data("prompt_ids")).tolist()
            shared = [piece[: len(piece) - len(token_ids)] for piece in rows if self._unread[index]]
            self._prompts[index] = prompt_ids, [piece.astype(np.int16) for piece in shared]
        routes = self._widen(rows) if rows else None
        if not self._unread[index]:
            del self._prompts[index]
        truncated = joined.has("support_sizes")
        return Rollout(
            prompt_ids=prompt_ids.copy(),
            token_ids=token_ids,
            logprobs=joined.array("logprobs", "<f4"),
            versions=joined.array("versions", "<i8"),
            routes=routes,
            text="".join(part.text for part in joined.parts) if joined.has("text") else None,
            finish_reason=FINISH_NAMES[head.finish_reason],
            support_sizes=joined.array("support_sizes", "<i4") if truncated else None,
            seed=head.seed,
            prompt_index=index,
            sample_index=head.sample_index,
            cached_tokens=head.cached_tokens,
            error=head.error,
            requested_tokens=max_new_tokens(self._request, self._request.prompts[index]),
            adapter=self._request.prompts[index].adapter or None,
            **sampling(self._request, self._request.prompts[index]),
            **joined.top(top_logprobs(self._request, self._request.prompts[index])),
        )

    def _widen(self, rows: list[NDArray[Any]]) -> NDArray[np.int16]:
        routes = self._allocate(sum(map(len, rows)), *rows[0].shape[1:])
        return np.concatenate(rows, out=routes)


def read_delta(delta: pb.TokenDelta) -> TokenDelta:
    return TokenDelta(
        prompt_index=delta.prompt_index,
        sample_index=delta.sample_index,
        start=delta.start,
        token_ids=view_ids(delta.token_ids).tolist(),
        logprobs=np.frombuffer(delta.logprobs, "<f4").copy(),
    )


def read_scores(
    requests: Sequence[pb.ScoreRequest], responses: Iterable[pb.ScoreResponse]
) -> list[Score]:
    """The results of one Score call, in the order of its sequences."""
    scores = {
        (index := joined.parts[0].index): _score(requests[index], joined)
        for joined in join([], (part for response in responses for part in response.parts))
    }
    return [scores[index] for index in range(len(scores))]


def _score(request: pb.ScoreRequest, joined: Joined[pb.Score]) -> Score:
    if joined.parts[0].adapter != request.adapter:
        message = "the server is too old for adapters; upgrade it"
        raise SamplerError(grpc.StatusCode.UNIMPLEMENTED, message)
    token_ids = view_ids(request.token_ids)[request.start or 1 :].copy()
    logprobs, top = joined.array("logprobs", "<f4"), joined.top(request.top_logprobs)
    if any(len(array) != len(token_ids) for array in (logprobs, *top.values())):
        message = "the server is too old to score rollouts or give top_logprobs; upgrade it"
        raise SamplerError(grpc.StatusCode.UNIMPLEMENTED, message)
    return Score(
        logprobs=logprobs,
        routes=joined.routes().astype(np.int16),
        versions=joined.array("versions", "<i8"),
        token_ids=token_ids,
        temperature=request.temperature or 1.0,
        **top,
    )


def read_status(response: pb.StatusResponse) -> Status:
    def values(kind: Any, message: object) -> dict[str, Any]:
        return {field.name: getattr(message, field.name) for field in fields(kind)}

    status = values(Status, response)
    status["replicas"] = tuple(ReplicaStatus(**values(ReplicaStatus, r)) for r in response.replicas)
    status["adapters"] = dict(sorted(response.adapters.items()))
    return Status(**status)
