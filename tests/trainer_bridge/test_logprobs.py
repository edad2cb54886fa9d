import math
from dataclasses import asdict

import numpy as np
import pytest
import torch

import trainer_bridge.logprobs
from tests.servers import serve
from tests.tiny import save_tiny
from tests.trainer_bridge.rollouts import make_rollout
from trainer_bridge import (
    Mismatch,
    SamplerClient,
    collate,
    gather_logprobs,
    load_rollouts,
    measure_mismatch,
    replay_routes,
    save_rollouts,
    token_logprobs,
)


@pytest.mark.parametrize("chunk", [2**26, 400])
def test_values_and_gradients_follow_each_rollouts_own_sampling(monkeypatch, chunk):
    monkeypatch.setattr(trainer_bridge.logprobs, "_CHUNK_ELEMENTS", chunk)
    logits = torch.randn(3, 7, 200, generator=torch.Generator().manual_seed(0)).requires_grad_()
    second_best = logits[0, 2:6].topk(2).indices[:, 1].tolist()
    sizes = np.int32([2, 50, 200, 3])
    rollouts = [
        make_rollout(3, 4, token_ids=second_best, temperature=0.5, support_sizes=sizes),
        make_rollout(2, 3, temperature=2.0),
        make_rollout(4, 1, temperature=0.0),
    ]
    expected = torch.zeros(3, 7, dtype=torch.float64)
    for row, rollout in enumerate(rollouts):
        for i, token in enumerate(rollout.token_ids):
            column = len(rollout.prompt_ids) + i
            weights = (logits[row, column - 1].double() / (rollout.temperature or 1)).exp()
            support = weights.sort(descending=True).values[: sizes[i] if row == 0 else None]
            expected[row, column] = (weights[token] / support.sum()).log()

    batch = collate(rollouts)
    for kept in (logits, logits[:, -batch.model_inputs()["logits_to_keep"] :]):
        actual = token_logprobs(kept, batch)
        torch.testing.assert_close(actual, expected.float())
        gradients = [
            torch.autograd.grad(x.sum(), logits, retain_graph=True) for x in (actual, expected)
        ]
        torch.testing.assert_close(*gradients)
    with pytest.raises(ValueError, match="miss completion tokens"):
        token_logprobs(logits[:, 2:], batch)


@pytest.mark.parametrize("chunk", [2**26, 400])
def test_gathered_logprobs_are_tempered_but_not_truncated(monkeypatch, chunk):
    monkeypatch.setattr(trainer_bridge.logprobs, "_CHUNK_ELEMENTS", chunk)
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 7, 200, generator=generator).requires_grad_()
    ids = torch.randint(-1, 4, (2, 7, 3), generator=generator)
    truncated = make_rollout(3, 4, temperature=0.5, support_sizes=np.int32([2] * 4))
    batch = collate([truncated, make_rollout(2, 3, temperature=0.5)])
    expected = (logits.double() / 0.5).log_softmax(2).roll(1, 1).gather(2, ids.clamp(min=0))
    expected = expected * (ids >= 0) * batch.completion_mask[..., None]
    actual = gather_logprobs(logits, batch, ids)
    torch.testing.assert_close(actual, expected.float())
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (actual, expected)))
    with pytest.raises(ValueError, match="token id 203 is outside the vocabulary of 200"):
        gather_logprobs(logits, batch, ids + 200)


def test_a_real_samplers_rollouts_have_ratio_one_under_any_sampling(tmp_path):
    model = save_tiny(tmp_path, "qwen2_moe")
    settings = [{"top_p": 0.5}, {"top_k": 4, "temperature": 2}, {"temperature": 0, "top_k": 2}, {}]
    with serve(tmp_path, "--kv-tokens", 2048) as server, SamplerClient(server.address) as client:
        calls = [
            client.generate([[5], [6, 7, 8]], n=2, max_new_tokens=9, seed=0, routes=True, **setting)
            for setting in settings
        ]
    save_rollouts(tmp_path / "r.parquet", (r for call in calls for group in call for r in group))
    for layout in ("right", "left", "packed"):
        batch = collate(load_rollouts(tmp_path / "r.parquet"), layout=layout)
        with replay_routes(model, batch.routes) as choices:
            logprobs = token_logprobs(model(**batch.model_inputs()).logits, batch)
        report = measure_mismatch(logprobs, batch, router_choices=choices)
        assert report.tokens > 100 and report.max_gap < 1e-4 and report.routes_differing < 0.01


def test_a_token_that_left_the_support_takes_its_last_place():
    batch = collate([make_rollout(1, 1, token_ids=[2], support_sizes=np.int32([2]))])
    logits = torch.tensor([[[6.0, 3.0, 2.0]] * 2]).log()
    assert token_logprobs(logits, batch)[0, 1].exp() == pytest.approx(2 / (6 + 2))


def test_a_batch_without_completions_gives_zeros_that_can_be_differentiated():
    batch = collate([make_rollout(3, 0, support_sizes=np.int32([]))])
    logprobs = token_logprobs(torch.ones(1, 3, 200, requires_grad=True), batch)
    assert logprobs.requires_grad and not logprobs.any()
    assert measure_mismatch(logprobs, batch).kl == 0


def test_the_mismatch_estimates_the_true_kl():
    # Ten draws in exactly the sampler's proportions make the estimate exact.
    sampler, trainer, draws = np.array([0.8, 0.2]), np.array([0.5, 0.5]), [0] * 8 + [1] * 2
    batch = collate([make_rollout(1, 10, logprobs=np.log(sampler[draws], dtype=np.float32))])
    report = measure_mismatch(torch.full((1, 11), math.log(0.5)), batch)
    assert report.kl == pytest.approx((sampler * np.log(sampler / trainer)).sum())
    assert report.max_gap == pytest.approx(math.log(2.5))
    assert report.mean_gap == pytest.approx(0.8 * math.log(1.6) + 0.2 * math.log(2.5))


def test_routes_differ_as_sets_and_parts_combine_into_the_whole():
    rollouts = [make_rollout(2, 4), make_rollout(2, 1, seed=1)]

    def report(rollouts):
        batch = collate(rollouts)
        choices = batch.routes.flip(-1).clamp(min=0)
        choices[:, 0, 0, 0] = 100
        return measure_mismatch(2 * batch.logprobs, batch, router_choices=choices)

    whole = report(rollouts)
    assert (whole.tokens, whole.routes, whole.routes_differing) == (5, 14, 2 / 14)
    combined = Mismatch.combine(report([rollout]) for rollout in rollouts)
    assert asdict(combined) == pytest.approx(asdict(whole))
