"""Timing the rest of a step on an engine that is in use."""

import pytest
import torch

from sampler.api import GroupRequest
from sampler.model.decoder import Decoder
from tests.engines import random_tokens, run, start_engine
from tests.parallel.cases import KINDS_OF_ATTENTION
from tests.tiny import save_tiny


@pytest.mark.parametrize("family", [*KINDS_OF_ATTENTION, "gpt_oss"])
def test_the_timed_step_reaches_no_expert_and_leaves_the_cache_alone(tmp_path, monkeypatch, family):
    def counting(decoder, x, routing, *others, real=Decoder.run_experts):
        routed.append((len(x), int((routing.experts >= 0).sum())))
        return real(decoder, x, routing, *others)

    save_tiny(tmp_path, family)
    routed = []
    with start_engine(tmp_path, kv_tokens=1024, max_running=8, draft_tokens=2) as engine:
        run(engine, GroupRequest(prompt=random_tokens(150), seed=0, max_new_tokens=4))
        before = engine.call(engine.runner.kv_cache.memory.clone)
        monkeypatch.setattr(Decoder, "run_experts", counting)
        # More sequences than can run, and more tokens than the pool holds.
        rest = engine.placer.profile(20, 0, 0, context=300, points=1)[0].rest
        assert torch.equal(engine.runner.kv_cache.memory, before)
    assert (rest.sequences, rest.context) == ([8], 300)
    assert {pairs for rows, pairs in routed if rows == 8} == {0}
