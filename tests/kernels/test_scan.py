import pytest
import torch
from torch.nn.functional import pad

from sampler_protos.transfer.chunks import WIDE_LANES
from tests.kernels.operands import DEVICE

fold_and_flag = pytest.importorskip("sampler_kernels.scan").fold_and_flag


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("lanes", "words"),
    [
        (1500, 2),
        (1500, 1500),
        (1500, 5200),
        (4, 254),
        pytest.param(WIDE_LANES, 70_000_002, marks=pytest.mark.gpu),
        pytest.param(WIDE_LANES, 2, marks=pytest.mark.gpu),
    ],
)
def test_lanes_are_summed_and_just_the_spans_that_are_not_finite_are_flagged(dtype, lanes, words):
    values = torch.randn(4 * words, device=DEVICE, dtype=dtype)
    values[::3], values[1::7] = torch.finfo(dtype).max, torch.finfo(dtype).min
    middle = len(values) // 8 * 4 + 1
    for at, bad in (0, 1), (-1, -torch.inf), (0, torch.nan), (middle, torch.inf), (-2, -torch.nan):
        spoilt = values.clone()
        spoilt[at] = bad
        sums, flags, span = fold_and_flag(spoilt.view(torch.int64), lanes, dtype)
        padded = pad(spoilt, (0, -len(values) % (4 * span)))
        assert torch.equal(sums, padded.view(torch.int64).view(-1, lanes).sum(0)[:words])
        expected = ~padded.view(-1, 4 * span).isfinite().all(1)
        assert flags.item() == sum(2**i for i in expected.nonzero().flatten().tolist())
        assert bool(flags) == (bad != 1)
