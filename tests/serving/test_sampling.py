"""What is drawn, and what is reported about it, against transformers."""

from itertools import combinations

import numpy as np
import pytest
import torch

from sampler_protos.v1 import sampler_pb2 as pb
from tests.checks import assert_follows, refused
from tests.serving.conftest import NAN_TOKEN
from tests.serving.tokenizer import CONFIG_EOS, TOKENIZER_EOS
from tests.tiny import assert_same_routes, reference

PROMPT = [11, 42, 7, 150, 99]


def tokens(groups):
    return [tuple(rollout.token_ids) for group in groups for rollout in group]


@pytest.mark.parametrize("name", ["chatty", "wide"])
def test_greedy_rollouts_equal_transformers(request, name):
    served = request.getfixturevalue(name)
    prompts = [PROMPT, list(range(20, 90)), [9]]
    groups = served.client.generate(prompts, n=2, max_new_tokens=6, temperature=0, routes=True)
    for index, group in enumerate(groups):
        assert [(r.prompt_index, r.sample_index) for r in group] == [(index, 0), (index, 1)]
        for rollout in group:
            assert rollout.prompt_ids == prompts[index]
            assert rollout.token_ids == assert_follows(rollout, served.model).argmax(-1).tolist()
        assert not np.shares_memory(group[0].routes, group[1].routes)


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_frequencies_and_logprobs_follow_the_tempered_reference(chatty, temperature):
    draws = 3000
    [group] = chatty.client.generate(
        [PROMPT], n=draws, max_new_tokens=1, temperature=temperature, seed=0
    )
    logits = torch.from_numpy(reference(chatty.model, PROMPT).logits[-1])
    logprobs = (logits / temperature).log_softmax(0).numpy()
    drawn = np.array([rollout.token_ids[0] for rollout in group])
    np.testing.assert_allclose([r.logprobs[0] for r in group], logprobs[drawn], atol=1e-3)

    order = np.argsort(logprobs)
    observed = np.bincount(drawn, minlength=len(logprobs))[order].reshape(8, -1).sum(1)
    expected = draws * np.exp(logprobs[order]).reshape(8, -1).sum(1)
    assert ((observed - expected) ** 2 / expected).sum() < 30  # 7 degrees of freedom: p = 1e-4


@pytest.mark.parametrize("truncation", [{"top_p": 0.5}, {"top_k": 5}])
def test_truncated_draws_state_their_normalization(chatty, truncation):
    [[rollout]] = chatty.client.generate(
        [PROMPT], max_new_tokens=12, temperature=0.7, seed=1, ignore_eos=True, **truncation
    )
    assert rollout.temperature == 0.7
    assert {name: getattr(rollout, name) for name in truncation} == truncation
    logits = reference(chatty.model, PROMPT + rollout.token_ids).logits[len(PROMPT) - 1 : -1]
    for row, token, size, logprob in zip(
        torch.from_numpy(logits) / 0.7,
        rollout.token_ids,
        rollout.support_sizes,
        rollout.logprobs,
        strict=True,
    ):
        mass = row.softmax(0).sort(descending=True).values.cumsum(0)
        assert size == truncation.get("top_k", int((mass < 0.5).sum()) + 1)
        support = row.topk(int(size))
        assert token in support.indices
        assert logprob == pytest.approx(float(row[token] - support.values.logsumexp(0)), abs=1e-3)


def test_top_k_one_is_greedy_with_certainty(chatty):
    [[only]] = chatty.client.generate([PROMPT], max_new_tokens=5, top_k=1)
    [[greedy]] = chatty.client.generate([PROMPT], max_new_tokens=5, temperature=0, top_p=0.5)
    assert only.token_ids == greedy.token_ids
    np.testing.assert_allclose(only.logprobs, 0, atol=1e-6)
    assert greedy.support_sizes is None


def test_nan_logits_fail_one_prompt_and_spare_its_neighbours(wide):
    prompts = [PROMPT, [5, NAN_TOKEN, 6], PROMPT[:3]]
    [left], [bad], [right] = wide.client.generate(
        prompts, max_new_tokens=3, temperature=0, ignore_eos=True, routes=True
    )
    assert bad.finish_reason == "error" and bad.error
    assert bad.token_ids == [] and len(bad.routes) == 2
    for rollout in (left, right):
        assert rollout.finish_reason == "length"
        assert_follows(rollout, wide.model)
    with refused("INTERNAL", "sequence 1"):
        wide.client.score(prompts)


def test_seeds_repeat_under_load_and_never_collide(chatty):
    def draw(prompts, seed):
        return chatty.client.generate(prompts, n=8, max_new_tokens=8, seed=seed, ignore_eos=True)

    first = draw([PROMPT, PROMPT], 0)
    assert len(set(tokens(first))) == 16
    load = chatty.client.stream([[3, 4]] * 5, n=4, max_new_tokens=500, ignore_eos=True)
    assert tokens(draw([PROMPT, PROMPT], 0)) == tokens(first)
    load.close()
    assert not set(tokens(draw([PROMPT, PROMPT], 1))) & set(tokens(first))

    fresh = [draw([PROMPT], None) for _ in range(2)] + [draw([PROMPT], [2**64 - 1])]
    for one, other in combinations(fresh, 2):
        assert not set(tokens(one)) & set(tokens(other))
    for [group] in [*fresh, first[1:]]:
        assert tokens(draw([PROMPT], [group[0].seed])) == tokens([group])


def test_a_raw_stub_gets_the_documented_defaults(chatty):
    def raw(**fields):
        prompt = pb.Prompt(token_ids=np.array(PROMPT, "<i4").tobytes())
        responses = chatty.stub.Generate(pb.GenerateRequest(prompts=[prompt], **fields))
        [rollout] = [part for response in responses for part in response.parts]
        assert not rollout.HasField("route_shape") and not rollout.HasField("support_sizes")
        return np.frombuffer(rollout.token_ids, "<i4").tolist()

    [[default]] = chatty.client.generate([PROMPT], 1, 256, 1.0, 1.0, 0, seed=0, ignore_eos=True)
    assert len(default.token_ids) == 256
    assert raw(seed=0, ignore_eos=True) == default.token_ids
    [[greedy]] = chatty.client.generate([PROMPT], max_new_tokens=8, temperature=0)
    assert raw(max_new_tokens=8, sampling=pb.Sampling(temperature=0)) == greedy.token_ids
    assert raw(max_new_tokens=8, ignore_eos=True) != raw(max_new_tokens=8, ignore_eos=True)


def test_the_eos_of_the_config_and_of_the_tokenizer_both_stop_and_are_kept(chatty):
    settings = {"n": 64, "max_new_tokens": 30, "temperature": 3, "seed": 0, "routes": True}
    [stopped] = chatty.client.generate([PROMPT], stop_token_ids=[77], **settings)
    [endless] = chatty.client.generate([PROMPT], ignore_eos=True, **settings)
    stops, last_tokens = {CONFIG_EOS, TOKENIZER_EOS, 77}, set()
    for rollout, whole in zip(stopped, endless, strict=True):
        assert whole.finish_reason == "length" and len(whole.token_ids) == 30
        end = next((i + 1 for i, token in enumerate(whole.token_ids) if token in stops), None)
        assert rollout.token_ids == whole.token_ids[:end]
        assert rollout.finish_reason == ("stop" if end else "length")
        if end:
            last_tokens.add(rollout.token_ids[-1])
            assert_follows(rollout, chatty.model, 3)
    assert last_tokens == stops


def test_records_of_no_one_and_many_tokens_have_a_row_per_input(chatty):
    lengths = [0, 1, 20, 0]
    prompts = [PROMPT, PROMPT, PROMPT, [8]]
    groups = chatty.client.generate(
        prompts, n=2, max_new_tokens=lengths, seed=0, ignore_eos=True, routes=True
    )
    for group, prompt, length in zip(groups, prompts, lengths, strict=True):
        for rollout in group:
            assert (len(rollout.token_ids), rollout.finish_reason) == (length, "length")
            assert rollout.routes.shape == (len(prompt) + length - 1, 2, 2)
            assert_follows(rollout, chatty.model)


def test_a_cached_prompt_still_has_its_routes(chatty):
    prompt = list(range(300, 10, -1))
    [[cold]], [[warm]] = (
        chatty.client.generate([prompt], max_new_tokens=2, seed=0, routes=True) for _ in range(2)
    )
    assert cold.cached_tokens == 0 < warm.cached_tokens
    assert_follows(warm, chatty.model)


def test_scores_equal_transformers_and_follow_forced_routes(chatty):
    sequences = [list(range(5, 60)), PROMPT, [9]]
    scores = chatty.client.score(sequences, temperature=0.5)
    for score, sequence in zip(scores, sequences, strict=True):
        expected = reference(chatty.model, sequence, 0.5)
        np.testing.assert_allclose(score.logprobs, expected.logprobs, atol=1e-3)
        assert_same_routes(score.routes, expected)

    own = scores[1].routes
    other = (own + 1) % 8
    other[0] = -1
    same, forced, free = chatty.client.score([PROMPT] * 3, 0.5, [own, torch.tensor(other), None])
    np.testing.assert_allclose(same.logprobs, free.logprobs, atol=1e-5)
    assert np.array_equal(np.sort(forced.routes), np.sort(np.concatenate([own[:1], other[1:]])))
    assert (np.abs(forced.logprobs - free.logprobs) > 1e-4).tolist() == [False, True, True, True]
