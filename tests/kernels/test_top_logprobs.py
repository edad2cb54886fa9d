import pytest
import torch

from sampler_kernels import sampling_ref, top_logprobs_ref
from sampler_kernels.operands import Draws
from tests.kernels.operands import DEVICE, draws_for, normal

sampling = pytest.importorskip("sampler_kernels.sampling")
kernel = pytest.importorskip("sampler_kernels.top_logprobs")
both = pytest.mark.parametrize(
    ("sample", "top_logprobs"),
    [(sampling.sample, kernel.top_logprobs), (sampling_ref.sample, top_logprobs_ref.top_logprobs)],
    ids=["triton", "torch"],
)


def ranking(row, k):
    values = row.tolist()
    return sorted(range(len(values)), key=lambda token: (-values[token], token))[:k]


def assert_bits_of_sample(sample, logits, draws, top, ranks):
    for rank in ranks:
        tokens = top.tokens[:, rank]
        scored = sample(logits, draws._replace(targets=tokens.clamp(min=0)), True).logprobs
        assert torch.equal(scored[tokens >= 0], top.logprobs[tokens >= 0, rank])


@both
def test_the_likeliest_have_the_bits_of_a_draw(sample, top_logprobs):
    logits = normal(3, 4500, dtype=torch.float32, std=2.0)
    logits[1] = logits[1].round()  # Ties above the last place, and across it.
    draws = draws_for(3, [0, 0.7, 1.3])
    top = top_logprobs(logits, draws, False, 128)
    assert top.tokens.tolist() == [ranking(row, 128) for row in logits]
    exact = (logits.double() / logits.new_tensor([[1], [0.7], [1.3]])).log_softmax(1)
    expected = exact.gather(1, top.tokens.long())
    torch.testing.assert_close(top.logprobs.double(), expected, rtol=0, atol=1e-5)
    assert_bits_of_sample(sample, logits, draws, top, [1, 127])


@both
def test_truncation_leaves_only_the_kept_tokens(sample, top_logprobs):
    logits = torch.tensor([[0.0, 3, -0.0, 1, -9], [0, 3, -1, 1, -9]], device=DEVICE)
    draws = draws_for(2, 1.0, top_p=[1, 0.9], top_k=[3, 0])
    top = top_logprobs(logits, draws, True, 5)
    assert top.tokens.tolist() == [[1, 3, 0, 2, -1], [1, 3, -1, -1, -1]]
    assert top.logprobs.exp().sum(1).tolist() == pytest.approx([1, 1])
    assert_bits_of_sample(sample, logits, draws, top, [1])


@both
@pytest.mark.parametrize("k", [1, 7])
def test_flat_short_and_broken_rows(sample, top_logprobs, k):
    logits = torch.zeros(5, 300, device=DEVICE)
    logits[1:3], logits[1, [250, 9]] = -torch.inf, 1.0
    logits[3, 5], logits[4, 5] = torch.nan, torch.inf
    top = top_logprobs(logits, draws_for(5), False, k)
    assert top.tokens[:2].tolist() == [list(range(k)), [9, 250, -1, -1, -1, -1, -1][:k]]
    assert torch.equal(top.logprobs[:2].isfinite(), top.tokens[:2] >= 0)
    assert not top.logprobs[2:].isfinite().any() and top.tokens.max() < 300
    few = top_logprobs(logits[:1, :3].contiguous(), draws_for(1), False, k)
    assert few.tokens.tolist() == [[0, 1, 2, -1, -1, -1, -1][:k]]


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [49155, 151936])
def test_the_likeliest_have_the_same_bits_in_any_batch_and_for_any_k(vocabulary):
    logits = normal(256, vocabulary, dtype=torch.float32, std=2.0)
    logits[::3] = logits[::3].bfloat16().float()
    draws = draws_for(256, 0.9, [1, 0.2] * 128, [0, 0, 0, 50] * 64)
    whole = kernel.top_logprobs(logits, draws, True, 128)
    order = logits.sort(descending=True, stable=True).indices[:, :128]
    sizes = sampling.sample(logits, draws, True).support_sizes
    assert torch.equal(whole.tokens, order.where(torch.arange(128).cuda() < sizes[:, None], -1))
    assert_bits_of_sample(sampling.sample, logits, draws, whole, range(128))
    for rows, truncate, k in (slice(0, None, 2), False, 128), (slice(5, 8), True, 20):
        own = Draws(*(each[rows].clone() for each in draws))
        part = kernel.top_logprobs(logits[rows].clone(), own, truncate, k)
        assert all(torch.equal(a, b[rows, :k]) for a, b in zip(part, whole, strict=True))
