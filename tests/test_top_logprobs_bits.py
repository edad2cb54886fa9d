"""On the Triton path, the likeliest tokens have the same bits however they were computed."""

from dataclasses import replace

import numpy as np
import pytest

from sampler.api import GroupRequest, Sampling, ScoreRequest
from tests.engines import random_tokens, run, start_engine
from tests.tiny import tiny_config


def assert_top_has_the_same_bits(engine, tokens, crowd):
    def request(length, **sampling):
        settings = Sampling(temperature=0.7, **sampling)
        prompt = random_tokens(length)
        return GroupRequest(prompt=prompt, seed=0, max_new_tokens=tokens, sampling=settings)

    probes = request(70, top_logprobs=128), request(3, top_k=9, top_logprobs=20)
    alone = [completion for probe in probes for completion in run(engine, probe)]
    batched = run(engine, *probes, replace(request(9), n=crowd), request(5, top_logprobs=1))
    text = probes[0].prompt + alone[0].token_ids.tolist()
    cached, whole = (
        ScoreRequest(tokens=text, temperature=0.7, top_logprobs=128, start=start)
        for start in (70, 1)
    )
    scores = run(engine, cached, *[whole] * (1 + crowd // 8))
    assert scores[0].cached_tokens == 64 and batched[2].top_logprobs is None
    for one, other in [*zip(alone, batched, strict=False), *((alone[0], s) for s in scores)]:
        for name in "logprobs", "top_token_ids", "top_logprobs":
            assert getattr(one, name).tobytes() == getattr(other, name)[-tokens:].tobytes(), name
    truncated = alone[1]
    assert np.array_equal((truncated.top_token_ids >= 0).sum(1), truncated.support_sizes)
    listed = truncated.top_logprobs[truncated.top_token_ids == truncated.token_ids[:, None]]
    assert listed.tobytes() == truncated.logprobs.tobytes()


@pytest.mark.slow
def test_in_interpreted_kernels(interpreter, tmp_path):
    tiny_config("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    options = {"moe_backend": "triton", "attention_backend": "triton", "dtype": "float16"}
    with start_engine(tmp_path, random_weights=True, kv_tokens=1024, **options) as engine:
        assert_top_has_the_same_bits(engine, tokens=2, crowd=1)


@pytest.mark.gpu
def test_on_a_gpu_with_graphs_and_without_compiling(tmp_path, monkeypatch):
    import triton

    tiny_config("qwen3_moe", vocab_size=49_155, hidden_size=512).save_pretrained(tmp_path)
    options = {"device": "cuda", "dtype": "bfloat16", "max_running": 64, "kv_tokens": 32768}
    with start_engine(tmp_path, random_weights=True, **options) as engine:
        compiled = []
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        assert_top_has_the_same_bits(engine, tokens=150, crowd=40)
        assert not compiled
