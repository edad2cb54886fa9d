"""Assertions on what a client gets back."""

from contextlib import contextmanager

import numpy as np
import pytest

from tests.tiny import assert_same_routes, reference_for
from trainer_bridge import SamplerError


@contextmanager
def refused(code, match=None):
    with pytest.raises(SamplerError, match=match) as raised:
        yield
    assert raised.value.code.name == code


def assert_follows(rollout, model, temperature=1.0):
    """It has the logprobs and routes that transformers gives. Returns the logits of each draw."""
    expected = reference_for(rollout, model, temperature)
    start = len(rollout.prompt_ids) - 1
    np.testing.assert_allclose(rollout.logprobs, expected.logprobs[start:], atol=2e-4)
    assert_same_routes(rollout.routes, expected)
    assert rollout.versions.shape == rollout.logprobs.shape
    return expected.logits[start:-1]


def assert_drawn_by(rollout, model, own):
    """The tokens that `own` marks have the model's logprobs. Returns its reference."""
    expected = reference_for(rollout, model, own=own)
    logprobs = expected.logprobs[len(rollout.prompt_ids) - 1 :]
    np.testing.assert_allclose(rollout.logprobs[own], logprobs[own], atol=2e-4)
    return expected


def assert_top_follows(rollout, model):
    """Each draw's likeliest tokens are those of transformers, and agree with its own logprob."""
    drawn, k = rollout.generated, rollout.top_token_ids.shape[1]
    assert (rollout.top_token_ids[~drawn] == -1).all()
    assert np.array_equal(np.isneginf(rollout.top_logprobs), rollout.top_token_ids == -1)
    temperature = rollout.temperature or 1
    logits = reference_for(rollout, model, temperature).logits
    logits = logits[len(rollout.prompt_ids) - 1 : -1] / temperature
    for at in np.flatnonzero(drawn):
        size = None if rollout.support_sizes is None else rollout.support_sizes[at]
        kept = np.sort(logits[at])[::-1][:size]
        total, listed = np.logaddexp.reduce(kept), rollout.top_token_ids[at] >= 0
        ids, logprobs = rollout.top_token_ids[at, listed], rollout.top_logprobs[at, listed]
        assert len(set(ids)) == min(k, len(kept))
        np.testing.assert_allclose(logprobs, kept[:k] - total, atol=1e-3)
        np.testing.assert_allclose(logprobs, logits[at, ids] - total, atol=1e-3)
        assert (logprobs[ids == rollout.token_ids[at]] == rollout.logprobs[at]).all()


def assert_all_follow(rollouts, model):
    assert rollouts
    for rollout in rollouts:
        assert_follows(rollout, model)


def assert_same_bits(rollouts, expected, fields=("logprobs", "routes")):
    assert rollouts
    for rollout, other in zip(rollouts, expected, strict=True):
        assert rollout.token_ids == other.token_ids
        for field in fields:
            one, two = getattr(rollout, field), getattr(other, field)
            assert one.shape == two.shape and one.tobytes() == two.tobytes(), field
