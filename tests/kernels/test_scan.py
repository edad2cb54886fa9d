import pytest
import torch

from tests.kernels.operands import DEVICE

fold_and_flag = pytest.importorskip("sampler_kernels.scan").fold_and_flag

LANES = 1500


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("words", [2, LANES, 3 * LANES + 700])
def test_lanes_are_summed_and_just_the_rows_that_are_not_finite_are_flagged(dtype, words):
    values = torch.randn(4 * words, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)
    values[::3], values[1::7] = torch.finfo(dtype).max, torch.finfo(dtype).min
    assert not fold_and_flag(values.view(torch.int64), LANES, dtype)[1].any()
    for at, bad in (
        (-1, -torch.inf),
        (0, torch.nan),
        (len(values) // 8 * 4 + 1, torch.inf),
        (-2, -torch.nan),
    ):
        spoilt = values.clone()
        spoilt[at] = bad
        sums, flags = fold_and_flag(spoilt.view(torch.int64), LANES, dtype)
        rows = torch.nn.functional.pad(spoilt, (0, -len(values) % (4 * LANES))).view(-1, 4 * LANES)
        assert torch.equal(sums, rows.view(torch.int64).sum(0)[:words])
        assert flags.bool().tolist() == (~rows.isfinite()).any(1).tolist()
