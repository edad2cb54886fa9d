"""Drafts on against off, on a CPU. tests/test_bit_exactness.py compares the bits on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sampler.api import GroupRequest, Sampling
from sampler.errors import StartupError
from sampler_kernels import backends
from tests.drafts.oracle import Oracle
from tests.engines import all_routes, random_tokens, run, start_engine
from tests.tiny import save_tiny

NEVER = 210
REQUESTS = [
    GroupRequest(
        prompt=random_tokens(length, 0, 200), seed=length, n=2, max_new_tokens=40, routes=True,
        sampling=sampling, stop_token_ids=frozenset(stops),
    )
    for length, sampling, stops in [
        (3, Sampling(top_k=30, top_logprobs=3), range(20)),
        (50, Sampling(temperature=0.7, top_p=0.9), []),
    ]
]  # fmt: skip


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.finish_reason == other.finish_reason != "error"
        np.testing.assert_array_equal(one.token_ids, other.token_ids)
        np.testing.assert_array_equal(np.sort(all_routes(one)), np.sort(all_routes(other)))
        np.testing.assert_array_equal(one.support_sizes, other.support_sizes)
        np.testing.assert_array_equal(one.top_token_ids, other.top_token_ids)
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-4)


def without_drafts(folder, family, requests):
    save_tiny(folder, family)
    with start_engine(folder) as engine:
        expected = run(engine, *requests)
        assert engine.status().drafted_tokens == 0  # `auto` never drafts on a CPU.
    return expected


def use(oracle, monkeypatch):
    monkeypatch.setattr("sampler.worker.drafts.SuffixDrafter", lambda *_: oracle)
    return oracle


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "gpt_oss", "llama4_text", "qwen3_5_moe_text", "glm4_moe_lite"]
)
def test_right_and_wrong_drafts_change_no_rollout(tmp_path, family, monkeypatch):
    expected = without_drafts(tmp_path, family, REQUESTS)
    assert {completion.finish_reason for completion in expected} == {"stop", "length"}
    oracle = use(Oracle(REQUESTS, expected), monkeypatch)
    with start_engine(tmp_path, draft_tokens=3) as engine:
        assert_same(run(engine, *REQUESTS), expected)
        right = engine.status()
        assert right.steps <= 12 and right.accepted_tokens > 0.65 * right.generated_tokens
        oracle.set_accuracy(0)
        seen = []
        engine.call(lambda: engine.observers.append(lambda routes: seen.append(len(routes))))
        assert_same(run(engine, *REQUESTS), expected)
        wrong = engine.call(engine.status)
        assert wrong.accepted_tokens == right.accepted_tokens
        assert wrong.drafted_tokens - right.drafted_tokens > 200
        assert sum(seen) <= wrong.computed_tokens - right.computed_tokens + 8
        assert sum(seen) <= 53 + right.generated_tokens + 8
        oracle.set_accuracy(0.6)
        assert_same(run(engine, *REQUESTS), expected)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="torch"),
        pytest.param({"attention_backend": "triton"}, id="interpreter", marks=pytest.mark.slow),
        pytest.param({"device": "cuda"}, id="gpu", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe_lite", "qwen3_5_moe_text"])
def test_nan_in_a_rejected_row_harms_nothing(tmp_path, monkeypatch, family, options, request):
    if "attention_backend" in options:
        request.getfixturevalue("interpreter")
    requests = [replace(REQUESTS[1], prompt=[1, 2, 3], n=1, max_new_tokens=8)]
    expected = without_drafts(tmp_path, family, requests)
    assert NEVER not in expected[0].token_ids
    use(Oracle(requests, expected, options.get("device", "cpu")), monkeypatch).set_accuracy(
        0.5, NEVER
    )
    with start_engine(tmp_path, draft_tokens=3, dtype="float32", **options) as engine:
        engine.call(lambda: engine.runner.weights.embedding[NEVER].fill_(torch.nan))
        assert_same(run(engine, *requests), expected)
        assert engine.status().drafted_tokens > engine.status().accepted_tokens > 0
        [failed] = run(engine, replace(requests[0], prompt=[NEVER, 1]))
        assert failed.finish_reason == "error"


def test_bad_counts_and_back_ends_without_drafts_are_refused_by_name(tmp_path, monkeypatch):
    save_tiny(tmp_path, "qwen3_moe")
    with pytest.raises(StartupError, match="--draft-tokens must be auto or from 0 to 15, not 16"):
        start_engine(tmp_path, draft_tokens=16)
    plain = replace(backends._torch_attention(None, None), drafts=False)
    monkeypatch.setitem(backends._ATTENTION, "torch", lambda *_: plain)
    with pytest.raises(StartupError, match=r"--draft-tokens 2 .* --attention-backend torch"):
        start_engine(tmp_path, draft_tokens=2)
