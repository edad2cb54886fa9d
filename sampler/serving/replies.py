"""Results to messages, one batch of a call at a time."""

import struct
from collections import Counter
from collections.abc import Sequence

import numpy as np

from sampler.api import Completion, ExpertIds, TokenDelta
from sampler.frontend.frontend import Rollout, Score
from sampler_protos import codec
from sampler_protos.v1 import sampler_pb2 as pb


class RolloutWriter:
    def __init__(self, reuse_prompts: bool) -> None:
        self._reuse_prompts = reuse_prompts
        self._written: Counter[int] = Counter()
        self._sent_prompts: dict[int, ExpertIds | None] = {}
        """For each unfinished group, the prompt's routes as its client last saw them."""

    def write(self, rollouts: Sequence[Rollout]) -> list[pb.GenerateResponse]:
        return list(codec.responses(pb.GenerateResponse, map(self._record, rollouts)))

    def _record(self, rollout: Rollout) -> codec.Record:
        prompt, completion, text = rollout
        request = prompt.request
        reuses, routes = self._reuse_prompts and self._has_prompt(rollout), completion.routes
        scalars = {
            "prompt_index": completion.request_index,
            "sample_index": completion.sample_index,
            "finish_reason": codec.FINISH_REASONS[completion.finish_reason],
            "error": completion.error[:500],
            "seed": request.seed,
            "cached_tokens": completion.cached_tokens,
            "reuses_prompt": reuses,
        }
        arrays: dict[str, bytes | str] = {
            "prompt_ids": b"" if reuses else codec.pack(prompt.reported_ids, "<i4"),
            "token_ids": codec.pack(completion.token_ids, "<i4"),
            **_logprob_fields(completion),
        }
        if completion.support_sizes is not None:
            arrays["support_sizes"] = codec.pack(completion.support_sizes, "<i4")
        if text is not None:
            arrays["text"] = text
        if routes is not None:
            if not reuses:
                if (before := completion.prompt_routes) is None:
                    rows = len(request.prompt) - 1 - request.routes_from
                    before = np.full((rows, *routes.shape[1:]), -1, np.int16)
                routes = np.concatenate([before, routes])
            scalars["route_shape"], arrays["routes"] = codec.pack_routes(routes)
        return scalars, arrays

    def _has_prompt(self, rollout: Rollout) -> bool:
        """A group's prompt routes can differ, after an abort or an update between two prefills."""
        index, routes = rollout.completion.request_index, rollout.completion.prompt_routes
        sent = self._sent_prompts.pop(index, None)
        self._written[index] += 1
        if self._written[index] < rollout.prompt.request.n:
            self._sent_prompts[index] = routes
        if sent is None or routes is None or sent is routes:
            return sent is routes and self._written[index] > 1
        return np.array_equal(sent, routes)


def write_deltas(deltas: Sequence[TokenDelta]) -> list[pb.GenerateResponse]:
    response = pb.GenerateResponse()
    for delta in deltas:
        response.deltas.add(
            prompt_index=delta.request_index,
            sample_index=delta.sample_index,
            start=delta.start,
            token_ids=struct.pack(f"<{len(delta.token_ids)}i", *delta.token_ids),
            logprobs=struct.pack(f"<{len(delta.logprobs)}f", *delta.logprobs),
        )
    return [response]


def write_scores(scores: Sequence[Score]) -> list[pb.ScoreResponse]:
    return list(codec.responses(pb.ScoreResponse, map(_score_record, scores)))


def _score_record(score: Score) -> codec.Record:
    request, completion = score
    assert completion.routes is not None
    shape, routes = codec.pack_routes(completion.routes)
    scalars = {"index": completion.request_index, "route_shape": shape, "adapter": request.adapter}
    return scalars, _logprob_fields(completion) | {"routes": routes}


def _logprob_fields(completion: Completion) -> dict[str, bytes]:
    """The arrays that rollouts and scores have in common."""
    dtypes = {"logprobs": "<f4", "versions": "<i8", "top_token_ids": "<i4", "top_logprobs": "<f4"}
    arrays = completion.per_token
    return {name: codec.pack(arrays[name], dtypes[name]) for name in dtypes if name in arrays}
