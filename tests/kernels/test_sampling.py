import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from sampler_kernels import sampling_ref
from sampler_kernels.operands import Draws
from tests.kernels.operands import DEVICE, draws_for, normal

sampling = pytest.importorskip("sampler_kernels.sampling")
both = pytest.mark.parametrize(
    "sample", [sampling.sample, sampling_ref.sample], ids=["triton", "torch"]
)


def logits_for(rows, vocabulary, std=2.0):
    return normal(rows, vocabulary, dtype=torch.float32, std=std)


@pytest.mark.parametrize("vocabulary", [211, 2500])
def test_the_kernel_draws_the_tokens_of_the_reference(vocabulary):
    logits = logits_for(12, vocabulary)
    draws = draws_for(12, temperature=[0, 0.5, 1, 2] * 3, target=[-1] * 10 + [0, vocabulary - 1])
    drawn, expected = (
        sampling.sample(logits, draws, False),
        sampling_ref.sample(logits, draws, False),
    )
    assert torch.equal(drawn.tokens, expected.tokens)
    assert drawn.tokens[0] == logits[0].argmax() and drawn.tokens[-1] == vocabulary - 1
    tempered = (
        logits.double() / torch.where(draws.temperatures == 0, 1, draws.temperatures)[:, None]
    )
    exact = tempered.log_softmax(-1).gather(1, drawn.tokens.long()[:, None])[:, 0]
    for result in (drawn, expected):
        torch.testing.assert_close(result.logprobs.double(), exact, rtol=0, atol=1e-5)


@both
@pytest.mark.parametrize(
    ("top_p", "top_k", "shift"), [(0.9, 0, 0), (1, 1, 0), (0.6, 40, -30), (1e-6, 9999, 0)]
)
def test_truncation_keeps_what_transformers_keeps(sample, top_p, top_k, shift):
    logits = logits_for(1, 4500) + shift
    drawn = sample(logits, draws_for(1, 0.8, top_p, top_k), True)
    kept = TopPLogitsWarper(top_p)(
        None, TopKLogitsWarper(top_k or 4500)(None, logits.double() / 0.8)
    )
    assert drawn.support_sizes[0] == kept.isfinite().sum()
    assert drawn.logprobs[0].item() == pytest.approx(
        kept.log_softmax(-1)[0, drawn.tokens[0]].item(), abs=1e-5
    )


@both
def test_neighbouring_floats_far_below_the_peak_are_told_apart(sample):
    logits = torch.tensor([[1e30, 0, 1e-45, 3e-45, -1e-45, -1e30]], device=DEVICE)
    assert sample(logits, draws_for(1, top_k=3), True).support_sizes.item() == 3


@both
def test_ties_with_the_last_kept_token_are_kept(sample):
    logits = torch.tensor([[-1.0, 0.0, 3.0, -0.0, -torch.inf]], device=DEVICE)
    assert sample(logits, draws_for(1, top_k=2), True).support_sizes.item() == 3


@both
@pytest.mark.parametrize("truncate", [False, True])
def test_logits_that_are_no_distribution_give_nan_and_a_valid_token(sample, truncate):
    logits = logits_for(4, 1100)
    logits[0, 1050], logits[1, 5], logits[2] = torch.nan, torch.inf, -torch.inf
    logits[3, :1090] = -torch.inf
    drawn = sample(logits, draws_for(4, top_p=[0.5, 1, 1, 1]), truncate)
    assert drawn.logprobs.isfinite().tolist() == [False, False, False, True]
    assert ((drawn.tokens >= 0) & (drawn.tokens < 1100)).all() and drawn.tokens[3] >= 1090


def test_frequencies_match_probabilities_across_chunks():
    logits = torch.full((3000,), -torch.inf, device=DEVICE)
    logits[[3, 900, 1024, 2047, 2999]] = torch.tensor([0.0, 1, -1, 2, 0.5], device=DEVICE)
    tokens = sampling_ref.sample(logits.expand(4000, -1), draws_for(4000, 2.0), False).tokens
    expected = (logits / 2).softmax(-1).cpu().numpy()
    seen = np.bincount(tokens.cpu(), minlength=3000) / 4000
    assert (abs(seen - expected) <= 4 * np.sqrt(expected / 4000)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [49155, 151936])
def test_a_draw_has_the_same_bits_in_any_batch_and_beside_truncated_rows(vocabulary):
    logits, draws = (
        logits_for(256, vocabulary),
        draws_for(256, 0.9, [1, 0.95] * 128, [0, 0, 0, 50] * 64),
    )
    whole, expected = sampling.sample(logits, draws, True), sampling_ref.sample(logits, draws, True)
    assert (whole.support_sizes - expected.support_sizes).abs().max() <= 2
    assert (whole.tokens == expected.tokens).sum() >= 255
    for rows, truncate in ((slice(0, None, 2), False), (slice(5, 8), True)):
        part = sampling.sample(
            logits[rows].clone(), Draws(*(d[rows].clone() for d in draws)), truncate
        )
        assert all(torch.equal(a, b[rows]) for a, b in zip(part, whole, strict=True))
