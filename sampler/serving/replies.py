"""The engine's completions to messages. Runs in a worker thread, one batch of a call at a time."""

from collections.abc import Sequence
from dataclasses import replace

import grpc
import numpy as np

from sampler.scheduling.requests import Completion, ExpertIds, GroupRequest
from sampler.serving.stops import StopFinder
from sampler.serving.text import Tokenizer
from sampler_protos import codec
from sampler_protos.errors import SamplerError
from sampler_protos.v1 import sampler_pb2 as pb


class RolloutWriter:
    def __init__(
        self,
        request: pb.GenerateRequest,
        groups: Sequence[GroupRequest],
        tokenizer: Tokenizer | None,
    ) -> None:
        self._groups = groups
        self._tokenizer = tokenizer
        self._reuse_prompts = request.reuse_prompts
        self._resumed = [
            group.prompt[len(group.prompt) - prompt.resumed_tokens :]
            for group, prompt in zip(groups, request.prompts, strict=True)
        ]
        self.stops: StopFinder | None = None
        if tokenizer and request.stop:
            self.stops = StopFinder(tokenizer, request.stop, self._resumed)
        self._unsent = [group.n for group in groups]
        # For each unfinished group, the prompt's routes as its client last saw them.
        self._sent_prompts: dict[int, ExpertIds | None] = {}

    def write(self, completions: Sequence[Completion]) -> list[pb.GenerateResponse]:
        completions = [self._trim(completion) for completion in completions]
        texts: Sequence[str | None] = [None] * len(completions)
        if self._tokenizer:
            texts = self._tokenizer.decode(
                [self._resumed[c.request_index] + c.token_ids.tolist() for c in completions]
            )
        return self.encode(completions, texts)

    def encode(
        self, completions: Sequence[Completion], texts: Sequence[str | None]
    ) -> list[pb.GenerateResponse]:
        return list(codec.responses(pb.GenerateResponse, map(self._record, completions, texts)))

    def _trim(self, completion: Completion) -> Completion:
        """Cuts what came after a stop string, whatever ended the sample in the end."""
        key = completion.request_index, completion.sample_index
        if not self.stops or (end := self.stops.find(key, completion.token_ids.tolist())) is None:
            return completion
        routes, sizes = completion.routes, completion.support_sizes
        return replace(
            completion,
            token_ids=completion.token_ids[:end],
            logprobs=completion.logprobs[:end],
            versions=completion.versions[:end],
            support_sizes=None if sizes is None else sizes[:end],
            routes=None if routes is None else routes[:end],
            finish_reason="stop",
            error="",
        )

    def _record(self, completion: Completion, text: str | None) -> codec.Record:
        index = completion.request_index
        group, routes = self._groups[index], completion.routes
        reuses = self._reuses_prompt(index, completion.prompt_routes)
        scalars = {
            "prompt_index": index,
            "sample_index": completion.sample_index,
            "finish_reason": codec.FINISH_REASONS[completion.finish_reason],
            "error": completion.error[:500],
            "seed": group.seed,
            "cached_tokens": completion.cached_tokens,
            "reuses_prompt": reuses,
        }
        arrays: dict[str, bytes | str] = {
            "prompt_ids": b"" if reuses else np.array(group.prompt, "<i4").tobytes(),
            "token_ids": codec.pack(completion.token_ids, "<i4"),
            "logprobs": codec.pack(completion.logprobs, "<f4"),
            "versions": codec.pack(completion.versions, "<i8"),
        }
        if completion.support_sizes is not None:
            arrays["support_sizes"] = codec.pack(completion.support_sizes, "<i4")
        if text is not None:
            arrays["text"] = text
        if routes is not None:
            if completion.prompt_routes is not None and not reuses:
                routes = np.concatenate([completion.prompt_routes, routes])
            scalars["route_shape"], arrays["routes"] = codec.pack_routes(routes)
        return scalars, arrays

    def _reuses_prompt(self, index: int, routes: ExpertIds | None) -> bool:
        if not self._reuse_prompts:
            return False
        # A group's rows can differ, after an abort or when new weights prefilled a late sample.
        sent = self._sent_prompts.get(index)
        reuses = index in self._sent_prompts and (
            sent is None or routes is None or sent is routes or np.array_equal(sent, routes)
        )
        self._sent_prompts[index] = routes
        self._unsent[index] -= 1
        if not self._unsent[index]:
            del self._sent_prompts[index]
        return reuses


def write_scores(completions: Sequence[Completion]) -> list[pb.ScoreResponse]:
    return list(codec.responses(pb.ScoreResponse, map(_score_record, completions)))


def size_in_memory(completion: Completion) -> int:
    """An upper bound: rows that a group shares count for each of its samples."""
    arrays = completion.prompt_routes, completion.routes
    return (
        sum(array.nbytes for array in arrays if array is not None)
        + 20 * len(completion.token_ids)
        + 1000
    )


def _score_record(completion: Completion) -> codec.Record:
    index = completion.request_index
    if completion.finish_reason == "abort":
        raise SamplerError(grpc.StatusCode.ABORTED, f"sequence {index} was aborted")
    if completion.finish_reason == "error":
        raise SamplerError(grpc.StatusCode.INTERNAL, f"sequence {index}: {completion.error}")
    assert completion.routes is not None
    shape, routes = codec.pack_routes(completion.routes)
    return {"index": index, "route_shape": shape}, {
        "logprobs": codec.pack(completion.logprobs, "<f4"),
        "versions": codec.pack(completion.versions, "<i8"),
        "routes": routes,
    }
