"""The attention that gives exact mode its gradients, with windows and sinks."""

import pytest
import torch

from trainer_bridge.exact import flash


def operands(lengths, device, dtype):
    torch.manual_seed(0)
    shapes = [*((sum(lengths), heads, 16) for heads in (4, 2, 2)), (4,)]
    bounds = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    tensors = [torch.randn(shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]
    return tensors, flash.Sequences(lengths, bounds)


def by_definition(q, k, v, sinks, lengths, window):
    owners = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    age = torch.arange(len(q))[:, None] - torch.arange(len(q))
    seen = (owners[:, None] == owners) & (age >= 0) & (age < (window or len(q)))
    k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
    weights = (torch.einsum("qhd,khd->hqk", q, k) * 0.3).exp() * seen
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


@pytest.mark.parametrize(("window", "with_sinks"), [(20, True), (0, True), (20, False)])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        pytest.param("cuda", torch.float16, 5e-3, marks=pytest.mark.gpu),
    ],
)
def test_gradients_match_the_definition(monkeypatch, device, dtype, tolerance, window, with_sinks):
    monkeypatch.setattr(flash, "MASKED_QUERIES", 64)
    (q, k, v, sinks), sequences = operands([1, 150, 21], device, dtype)
    inputs = [q, k, v, sinks if with_sinks else None]
    wide = [x if x is None else x.detach().cpu().double().requires_grad_() for x in inputs]
    out = flash.causal_attention(*inputs, sequences, window, 0.3)
    expected, grad = by_definition(*wide, sequences.lengths, window), torch.randn_like(out)
    out.backward(grad)
    expected.backward(grad.to(expected))
    pairs = [(x.grad, y.grad) for x, y in zip(inputs, wide, strict=True) if x is not None]
    for ours, truth in [(out, expected), *pairs]:
        assert (ours.cpu() - truth).norm() < tolerance * truth.norm()


@pytest.mark.gpu
def test_memory_is_linear_in_the_sequence():
    """One head's scores alone would take 2 GiB."""
    tensors, sequences = operands([2**15], "cuda", torch.bfloat16)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for window in (0, 128):
        flash.causal_attention(*tensors, sequences, window, 0.3).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 2**28
