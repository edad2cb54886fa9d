"""The likeliest tokens, and scores of rollouts, through a real server."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from sampler_protos import codec
from sampler_protos.v1 import sampler_pb2 as pb
from tests.checks import assert_top_follows, refused
from tests.engines import random_tokens
from tests.episodes.cases import PROMPT, all_ids, cut
from tests.servers import wait_until
from tests.snippets import run_snippets
from tests.tiny import assert_same_routes, reference
from trainer_bridge import (
    AsyncSamplerClient,
    collate,
    collate_scores,
    replay_routes,
    token_logprobs,
)

TURN = {"max_new_tokens": 6, "ignore_eos": True}


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 0.7}, {"top_p": 0.3}, {"top_k": 5}], ids=str
)
def test_the_likeliest_tokens_are_those_of_transformers(agent, client, settings):
    settings = settings | TURN | {"n": 2, "seed": 0}
    [plain], [group] = (client.generate([PROMPT], top_logprobs=k, **settings) for k in (0, 128))
    for rollout, without in zip(group, plain, strict=True):
        assert rollout.token_ids == without.token_ids and without.top_logprobs is None
        assert rollout.top_token_ids.shape == rollout.top_logprobs.shape == (6, 128)
        assert_top_follows(rollout, agent.models[0])


def test_an_episode_keeps_its_likeliest_tokens_through_turns_and_a_resume(agent, client):
    [[first]] = client.generate([PROMPT], top_logprobs=3, seed=0, routes=True, **TURN)
    [second] = client.extend([first], [[7, 8]], **TURN)
    [resumed] = client.resume([cut(second, 2)], ignore_eos=True)
    assert np.array_equal(resumed.top_token_ids, second.top_token_ids)
    assert np.array_equal(second.top_logprobs[:6], first.top_logprobs)
    assert_top_follows(resumed, agent.models[0])

    plain = replace(first, top_token_ids=None, top_logprobs=None)
    wider, late = client.extend([first, plain], [[7, 8]] * 2, top_logprobs=5, **TURN)
    assert (wider.top_token_ids >= 0).sum(1).tolist() == [3] * 6 + [0] * 2 + [5] * 6
    assert (late.top_token_ids >= 0).sum(1).tolist() == [0] * 8 + [5] * 6
    [full] = client.extend([second], [[7] * 2000])
    assert np.array_equal(full.top_logprobs, second.top_logprobs)
    with pytest.raises(ValueError, match="rollout 0 has 3 top_token_ids a token, but rollout 1 5"):
        collate([second, wider])


def test_a_stop_string_or_an_abort_cuts_the_likeliest_tokens_too(agent, client):
    settings = {"top_logprobs": 128, "seed": 0, "ignore_eos": True, "max_new_tokens": 900}
    [[stopped]] = client.generate([PROMPT], stop=list("aeiou"), **settings)
    before = client.status().generated_tokens
    stream = client.stream([PROMPT] * 2, **settings | {"max_new_tokens": [900, 0]})
    wait_until(lambda: client.status().generated_tokens > before + 3)
    stream.abort()
    empty, aborted = stream
    assert (stopped.finish_reason, aborted.finish_reason) == ("stop", "abort")
    assert empty.top_token_ids.shape == (0, 128)
    for rollout in stopped, aborted:
        assert_top_follows(rollout, agent.models[0])


def test_a_shared_prompt_is_scored_once_and_a_long_score_comes_in_parts(agent, client):
    [group] = client.generate([random_tokens(193)], n=4, **TURN)
    client.sync_weights(agent.models[1])
    before = client.status().computed_tokens
    scores = client.score(group)
    assert client.status().computed_tokens - before == 192 + 4 * 6
    for rollout, score in zip(group, scores, strict=True):
        expected = reference(agent.models[1], all_ids(rollout))
        np.testing.assert_allclose(score.logprobs, expected.logprobs[-6:], atol=2e-4)
        assert np.array_equal(np.sort(score.routes), np.sort(expected.routes[-6:]))
        assert score.top_token_ids is None and score.token_ids.tolist() == rollout.token_ids

    async def score_whole(tokens):
        async with AsyncSamplerClient(agent.server.address) as own:
            return await own.score([tokens], top_logprobs=128)

    [whole] = asyncio.run(score_whole(tokens := random_tokens(1024)))
    assert 2 * whole.top_logprobs.nbytes > codec.RESPONSE_BYTES
    # Among so many tokens, two experts all but tie somewhere, and the CPU decides which wins.
    assert_same_routes(whole.routes, reference(agent.models[1], tokens))
    with replay_routes(agent.models[1], torch.from_numpy(whole.routes)[None]):
        expected = torch.tensor(reference(agent.models[1], tokens[:-1]).logits).log_softmax(1)
    np.testing.assert_allclose(whole.top_logprobs, expected.topk(128).values, atol=2e-3)


@pytest.mark.parametrize("layout", ["right", "left", "packed"])
def test_scores_line_up_with_a_batch_of_episodes(agent, client, layout):
    settings = {"temperature": 0.6, "top_logprobs": 4, "seed": 1, "routes": True}
    groups = client.generate([PROMPT, [9], PROMPT * 14], max_new_tokens=[5, 0, 2], **settings)
    episodes = client.extend([r for [r] in groups], [[7, 8, 9], None, []])
    batch = collate(episodes, layout=layout)
    scores = client.score(episodes, temperature=None, top_logprobs=4)
    forced = client.score(episodes, 0.6, [r.routes for r in episodes], top_logprobs=4)
    whole = client.score(map(all_ids, episodes), 0.6, top_logprobs=4)
    for each in scores, forced, whole:
        target = collate_scores(each, batch)
        for name in "logprobs", "versions", "temperatures", "top_token_ids", "top_logprobs":
            actual, expected = getattr(target, name), getattr(batch, name)
            torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)
    logits = agent.models[0](**target.model_inputs()).logits
    torch.testing.assert_close(token_logprobs(logits, target), target.logprobs, rtol=0, atol=2e-4)
    with pytest.raises(ValueError, match="score 0 is not of the batch's rollout 0"):
        collate_scores(scores[::-1], batch)
    with pytest.raises(ValueError, match="2 scores for a batch of 3"):
        collate_scores(scores[1:], batch)


def test_what_cannot_be_asked_for_is_named(client):
    groups = client.generate([PROMPT], **TURN)
    for cause, call in {
        "prompt 0: 129 top_logprobs is over": lambda: client.generate([PROMPT], top_logprobs=129),
        "rollout 0: 129 top_logprobs": lambda: client.extend(groups[0], [[]], top_logprobs=129),
        "sequence 0: 129 top_logprobs": lambda: client.score([PROMPT], top_logprobs=129),
        "top_logprobs must be an integer": lambda: client.score([PROMPT], top_logprobs=True),
        "temperature must be a number": lambda: client.score([PROMPT], temperature=None),
        "rollouts, not groups": lambda: client.score(groups),
    }.items():
        with refused("INVALID_ARGUMENT", cause):
            call()


@pytest.mark.parametrize("fields", [{"start": 2}, {"top_logprobs": 1}], ids=str)
def test_a_server_that_ignored_the_new_fields_of_a_score_is_named(fields):
    shape, routes = codec.pack_routes(np.zeros((2, 1, 1), np.int16))
    old = pb.Score(logprobs=bytes(8), versions=bytes(16), route_shape=shape, routes=routes)
    request = pb.ScoreRequest(token_ids=bytes(12), **fields)
    with refused("UNIMPLEMENTED", "too old to score rollouts or give top_logprobs"):
        codec.read_scores([request], [pb.ScoreResponse(parts=[old])])


def test_the_pages_snippets(agent, client):
    """With itself for a teacher, the student has nothing to learn."""
    model = agent.models[0]
    names = run_snippets(
        "distillation.md", student=client, teacher=client, model=model, prompts=[PROMPT, [3]]
    )
    target, drawn = names["target"], names["target"].completion_mask
    entropy = torch.special.entr(target.top_logprobs.exp()).sum(-1)
    torch.testing.assert_close(names["cross_entropy"], entropy, rtol=0, atol=1e-3)
    assert model.lm_head.weight.grad.any() and entropy[drawn].min() > 0
    model.zero_grad()
    assert names["advantages"].abs().max() < 2e-4 and abs(names["reverse_kl"]) < 2e-4
    assert (names["ratio"] - 1).abs().max() < 1e-3
