"""An episode has the log-probabilities of its whole text, in the sampler and in the trainer."""

from contextlib import contextmanager

import numpy as np
import pytest

from tests.engines import random_tokens
from tests.servers import serve
from tests.tiny import save_tiny
from tests.trainer_bridge.exact.cases import differentiate, exact, stock
from tests.trainer_bridge.exact.test_bits import SMALL_STEPS, serve_exactly
from trainer_bridge import SamplerClient, collate, measure_mismatch


def assert_four_turns_agree(client, model, forward, scale, atol=0.0):
    """Prompts, turns and what is given have up to `scale` tokens."""
    settings = {"max_new_tokens": scale // 2, "ignore_eos": True}
    prompts = [random_tokens(1), random_tokens(scale)]
    groups = client.generate(prompts, n=2, seed=0, temperature=0.7, routes=True, **settings)
    episodes = [rollout for group in groups for rollout in group]
    for turn in range(3):
        lengths = np.roll([0, 1, scale // 2 + 1, scale], turn)
        episodes = client.extend(episodes, map(random_tokens, lengths), **settings)

    scores = client.score([r.prompt_ids + r.token_ids for r in episodes], temperature=0.7)
    for episode, score in zip(episodes, scores, strict=True):
        drawn = episode.generated
        scored = score.logprobs[-len(drawn) :][drawn]
        assert len(scored) == 4 * (scale // 2)
        np.testing.assert_allclose(episode.logprobs[drawn], scored, rtol=0, atol=atol)
        assert np.array_equal(np.sort(episode.routes), np.sort(score.routes))
    batch = collate(episodes, layout="packed").to(model.device)
    report = measure_mismatch(differentiate(model, batch, forward)[0], batch)
    assert report.tokens == 16 * (scale // 2) and report.max_gap <= atol


@contextmanager
def serve_ranks(folder):
    flags = "--expert-parallel", 2, "--kv-tokens", 16384
    with serve(folder, *flags) as server, SamplerClient(server.address) as client:
        yield client


@pytest.mark.slow
def test_four_turns_agree_closely_on_two_cpu_ranks(tmp_path):
    model = save_tiny(tmp_path, "gpt_oss")
    model.set_attn_implementation("eager")
    with serve_ranks(tmp_path) as client:
        assert_four_turns_agree(client, model, stock, scale=40, atol=2e-4)


@pytest.mark.slow
def test_four_turns_have_the_same_bits_in_interpreted_kernels(interpreter, tmp_path):
    model = save_tiny(tmp_path, "granitemoe", num_hidden_layers=1)
    with serve_exactly(tmp_path, model, "--dtype", "float16", "--kv-tokens", 1024) as client:
        assert_four_turns_agree(client, model, exact, scale=2)


@pytest.mark.gpu
def test_four_turns_have_the_bits_of_score_and_of_exact_mode(tmp_path):
    model = save_tiny(tmp_path, "gpt_oss").cuda().train()
    flags = "--device", "cuda", "--dtype", "bfloat16", *SMALL_STEPS
    with serve_exactly(tmp_path, model, *flags) as client:
        assert_four_turns_agree(client, model, exact, scale=150)
        assert client.status().cached_tokens > 0
