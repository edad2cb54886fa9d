import pytest
import torch

from sampler_kernels.formats.base import Packed
from sampler_kernels.formats.fp8 import FP8
from sampler_kernels.operands import ExpertExtras
from sampler_kernels.variants import Gating
from tests.kernels.operands import DEVICE, DTYPES, HALF, ints, normal
from tests.kernels.test_experts import free, route

experts = pytest.importorskip("sampler_kernels.experts")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rows_of_any_size_keep_four_bits_and_round_only_once(dtype):
    sizes = 1.07 ** torch.arange(-80, 80, device=DEVICE)[:, None]
    weight = (normal(160, 64, dtype=torch.float32) * sizes).to(dtype)
    values, scales = FP8.pack(weight)
    largest = weight.abs().amax(1) / scales
    assert ((largest > 224) & (largest <= 448)).all() and (scales.frexp().mantissa == 0.5).all()
    rounded = FP8.unpack(Packed(values, scales), dtype)
    assert torch.equal(rounded.double(), values.double() * scales[:, None])
    error = (rounded.double() - weight).abs()
    assert (error <= torch.maximum(weight.abs() / 16, scales[:, None] / 1024)).all()
    assert torch.equal(FP8.round(rounded), rounded)


def test_a_row_of_zeros_stays_zero_and_a_broken_row_stays_broken():
    weight = torch.zeros(3, 16, device=DEVICE, dtype=HALF)
    weight[1, 3], weight[2, 5] = torch.nan, torch.inf
    values, scales = FP8.pack(weight)
    assert scales[1:].isnan().all() and not FP8.unpack(Packed(values, scales), HALF)[0].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_widens_every_code_exactly(dtype):
    codes = [code if code & 0x7F != 0x7F else 0 for code in range(256)]
    values = ints(codes, torch.uint8).view(FP8.values_dtype).view(1, 16, 16)
    x, scales = torch.eye(16, device=DEVICE, dtype=dtype), torch.ones(1, 16, device=DEVICE)
    routing = route(x, scales, free(16, 1), ints(range(16)), Gating())
    extras = ExpertExtras(down_scales=scales)
    out = experts.grouped_gemm(x, routing, values, extras, gated=False)
    assert torch.equal(out[:, 0], values[0].T.to(dtype))
