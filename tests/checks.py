"""Assertions on what a client gets back."""

from contextlib import contextmanager

import numpy as np
import pytest

from tests.tiny import assert_same_routes, reference
from trainer_bridge import SamplerError


@contextmanager
def refused(code, match=None):
    with pytest.raises(SamplerError, match=match) as raised:
        yield
    assert raised.value.code.name == code


def assert_follows(rollout, model, temperature=1.0):
    """It has the logprobs and routes that transformers gives. Returns the logits of each draw."""
    expected = reference(model, rollout.prompt_ids + rollout.token_ids, temperature)
    start = len(rollout.prompt_ids) - 1
    np.testing.assert_allclose(rollout.logprobs, expected.logprobs[start:], atol=2e-4)
    assert_same_routes(rollout.routes, expected)
    assert rollout.versions.shape == rollout.logprobs.shape
    return expected.logits[start:-1]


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
