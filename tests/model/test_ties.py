"""The checks against transformers accept either side of a router's tie, and nothing else."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.engines import random_tokens
from tests.tiny import reference, reference_for, tiny_model

TOKENS, POSITION = random_tokens(20), 10


def with_margin(model, layer, margin):
    """A copy in which, at one position, the last chosen expert leads the next by `margin`."""
    model, rows = deepcopy(model), []
    router = model.model.layers[layer].mlp.gate
    with router.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0][POSITION])):
        reference(model, TOKENS)
    scores, experts = (router.weight.data @ rows[0]).topk(router.top_k + 1)
    shift = (scores[-2] - scores[-1] - margin) / torch.dot(rows[0], rows[0])
    router.weight.data[experts[-1]] += shift * rows[0]
    return model


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize(("margin", "accepted"), [(3e-6, True), (1e-4, False)])
def test_the_other_expert_is_accepted_only_in_a_tie(layer, margin, accepted):
    model = tiny_model("qwen3_moe")
    ours, theirs = (with_margin(model, layer, sign * margin) for sign in (-1, 1))
    logprobs = reference(ours, TOKENS).logprobs
    rollout = SimpleNamespace(prompt_ids=TOKENS[:1], token_ids=TOKENS[1:], logprobs=logprobs)
    assert not np.allclose(logprobs, reference(theirs, TOKENS).logprobs, atol=1e-3)
    expected = reference_for(rollout, theirs, own=np.ones(len(logprobs), bool))
    assert np.allclose(logprobs, expected.logprobs, atol=2e-4) == accepted
