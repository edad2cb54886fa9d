import pytest
import torch

from sampler_kernels.formats.bf12 import BF12
from sampler_kernels.operands import ExpertExtras
from sampler_kernels.tiles import Tile
from sampler_kernels.variants import Gating
from tests.kernels.operands import DEVICE, DTYPES, ints, normal
from tests.kernels.test_experts import free, route
from tests.tiny import bf12_rows

experts = pytest.importorskip("sampler_kernels.experts")


def test_every_bfloat16_rounds_to_nearest_once_beside_a_largest_weight_of_any_size():
    every = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.bfloat16)
    tops = ints([0, 1, 0x7F, 0x80, 0x3FF, 0xB00, 0x3CA3, 0x3F80, 0x3FFF, 0x7801, 0x7F7F]).short()
    weight = every.where(every.abs() <= tops.view(torch.bfloat16)[:, None], 0)
    rounded = BF12.unpack(BF12.pack(weight), torch.bfloat16)
    assert torch.equal(rounded.double().cpu(), bf12_rows(weight.cpu()))
    assert torch.equal(rounded.signbit(), weight.signbit())
    large = weight.abs().double() >= weight.abs().amax(1, keepdim=True).double() * 2**-14
    assert torch.equal(rounded[large], weight[large])
    assert torch.equal(BF12.round(weight), rounded)
    assert all(map(torch.equal, BF12.pack(rounded), BF12.pack(weight)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes_are_rounded_to_bfloat16_first(dtype):
    weight = (normal(64, 96, dtype=torch.float32) ** 5 * 1e-3).to(dtype)
    rounded = BF12.unpack(BF12.pack(weight), dtype)
    assert torch.equal(rounded.double().cpu(), bf12_rows(weight.cpu()))


def test_a_row_that_is_not_finite_stays_so_and_spares_the_others():
    weight = torch.ones(4, 32, device=DEVICE, dtype=torch.bfloat16)
    weight[1, 3], weight[2, 5], weight[3, 0] = torch.nan, torch.inf, -torch.inf
    rounded = BF12.unpack(BF12.pack(weight), torch.bfloat16)
    assert rounded[1:].isnan().all() and (rounded[0] == 1).all()


def test_a_rank_without_experts_packs_nothing():
    assert BF12.unpack(BF12.pack(normal(0, 8, 64)), torch.bfloat16).shape == (0, 8, 64)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_unpacks_every_code_exactly_wherever_it_is_in_a_row(dtype):
    codes = torch.arange(4096 * 3, device=DEVICE) * 1021 % 4096
    weight = (codes % 2048 - (codes >> 11 << 15)).short().view(torch.bfloat16) * 2.0**112
    weight = weight.view(1, -1, 96)
    values, scales = BF12.pack(weight)
    x = torch.eye(96, device=DEVICE, dtype=dtype)
    routing = route(x, torch.ones(1, 96, device=DEVICE), free(96, 1), ints(range(96)), Gating())
    extras, tile = ExpertExtras(down_scales=scales), Tile(32, 64, 64, 4, 2, swap=True, tma=True)
    out = experts.grouped_gemm(x, routing, values, extras, gated=False, tile=tile)
    assert torch.equal(out[:, 0], weight[0].T.to(dtype))
