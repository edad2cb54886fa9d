import math
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sampler_protos import codec
from sampler_protos.errors import shorten
from sampler_protos.v1 import sampler_pb2 as pb
from tests.checks import refused


@pytest.mark.parametrize(("experts", "width"), [(128, 1), (129, 1), (256, 1), (257, 2), (512, 2)])
def test_the_last_expert_survives_and_differs_from_padding(experts, width):
    for other, expected_width in [(0, width), (-1, 2)]:
        routes = np.array([[[experts - 1, other]]], np.int16)
        shape, data = codec.pack_routes(routes)
        assert shape.bytes_per_id == expected_width
        part = pb.Score(route_shape=shape, routes=data)
        [score] = codec.read_scores([pb.ScoreRequest()], [pb.ScoreResponse(parts=[part])])
        assert score.routes.dtype == np.int16
        assert score.routes.tolist() == [[[experts - 1, other]]]
        assert torch.arange(experts)[torch.from_numpy(score.routes).long()][0, 0, 0] == experts - 1


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.sampled_from([0, 1, 49_875, 50_000, 249_375, 300_000]), max_size=3))
def test_results_of_any_size_are_cut_under_the_default_limit_and_joined(lengths):
    def record(index, length):
        ids = np.arange(length)
        return {"sample_index": index, "finish_reason": pb.FINISH_REASON_STOP}, {
            "prompt_ids": codec.pack(np.array([5]), "<i4"),
            "token_ids": codec.pack(ids, "<i4"),
            "logprobs": codec.pack(-ids, "<f4"),
            "versions": codec.pack(ids, "<i8"),
            "text": "\N{GRINNING FACE}" * 4 * length,
        }

    request = pb.GenerateRequest(prompts=[pb.Prompt()], n=len(lengths))
    reader = codec.RolloutReader(request, allocate=None)
    rollouts = []
    for response in codec.responses(pb.GenerateResponse, map(record, range(3), lengths)):
        data = response.SerializeToString()
        assert len(data) < 4 * 2**20
        rollouts += reader.read(pb.GenerateResponse.FromString(data))

    assert [rollout.sample_index for rollout in rollouts] == list(range(len(lengths)))
    for rollout, length in zip(rollouts, lengths, strict=True):
        assert rollout.token_ids == list(range(length))
        assert np.array_equal(rollout.logprobs, -np.arange(length))
        assert np.array_equal(rollout.versions, np.arange(length))
        assert rollout.text == "\N{GRINNING FACE}" * 4 * length
        assert rollout.support_sizes is None and rollout.routes is None


def test_routes_that_fit_their_shape_are_read_and_all_others_are_refused():
    sizes, read = [0, 1, 2, 3, 2**29, 2**32 - 1], 0
    for *size, width, length in product(sizes, sizes, sizes, range(4), range(13)):
        rows, layers, top_k = size
        shape = pb.RouteShape(rows=rows, layers=layers, top_k=top_k, bytes_per_id=width)
        data = bytes(range(length))
        if width in (1, 2) and math.prod(size) * width == length and max(size) < 2**30:
            routes = codec.view_routes(shape, data)
            assert (list(routes.shape), routes.tobytes()) == (size, data)
            read += routes.size > 0
        else:
            with refused("INVALID_ARGUMENT"):
                codec.view_routes(shape, data)
    assert read > 30


def test_long_error_text_is_cut_between_characters():
    assert shorten("\N{EURO SIGN}" * 5000) == "\N{EURO SIGN}" * 666 + "..."
