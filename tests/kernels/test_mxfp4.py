import pytest
import torch

from sampler_kernels.formats import mxfp4
from sampler_kernels.formats.mxfp4 import MXFP4
from sampler_kernels.operands import ExpertExtras
from sampler_kernels.tiles import ROW_BUCKETS, Gemm, Tile, candidates, current_gpu
from sampler_kernels.variants import Gating
from tests.kernels.operands import DEVICE, DTYPES, ints, normal
from tests.kernels.test_experts import free, route
from tests.tiny import E2M1, mxfp4_rows

experts = pytest.importorskip("sampler_kernels.experts")

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def published(codes, scales, dtype):
    """Codes [..., blocks, 32] and E8M0 bytes [..., blocks], less the values that overflow."""
    values = torch.cat([E2M1, -E2M1])[codes] * 2 ** (scales[..., None].double() - 127)
    return values.to(dtype).nan_to_num(posinf=0, neginf=0).flatten(-2).to(DEVICE)


def assert_same_bits(actual, expected):
    assert torch.equal(actual, expected) and torch.equal(actual.signbit(), expected.signbit())


@pytest.mark.parametrize("dtype", FLOATS)
def test_published_values_are_kept_whatever_their_scale_and_largest_code(dtype):
    every = torch.arange(32) % 16
    codes = every.where(every % 8 <= torch.arange(8)[:, None], every & 8).expand(255, 8, 32)
    weight = published(codes, torch.arange(255)[:, None].expand(255, 8), dtype)
    assert_same_bits(MXFP4.round(weight), weight)
    mixed = weight.view(-1, 32)[torch.randperm(255 * 8)].view(-1, 17 * 32)
    assert_same_bits(MXFP4.round(mixed), mixed)


@pytest.mark.parametrize("dtype", FLOATS)
def test_weights_round_to_nearest_and_ties_to_even(dtype):
    info, sixteenths = torch.finfo(dtype), torch.randint(-128, 129, (300, 96), device=DEVICE) / 16
    sizes = torch.tensor([info.tiny / 8, info.tiny, 2**-6, 1, info.max / 64], device=DEVICE)
    samples = sixteenths, sixteenths.clamp(-6, 6), normal(300, 96, dtype=torch.float32)
    weight = (torch.cat(samples) * sizes[:, None, None]).to(dtype)
    assert_same_bits(MXFP4.round(weight).double().cpu(), mxfp4_rows(weight.cpu()))


def test_a_block_that_is_not_finite_stays_so_and_spares_the_others():
    weight = torch.ones(4, 64, device=DEVICE, dtype=torch.bfloat16)
    weight[1, 3], weight[2, 5], weight[3, 0] = -torch.nan, torch.inf, -torch.inf
    rounded = MXFP4.round(weight)
    assert rounded[1:, :32].isnan().all() and (rounded[0] == 1).all()
    assert (rounded[:, 32:] == 1).all()
    x = torch.ones(1, 64, device=DEVICE)
    assert times(x, MXFP4.pack(weight[None]).values)[0].isnan().tolist() == [0, 1, 1, 1]


def test_batches_and_strides_change_nothing(monkeypatch):
    weight = normal(3, 96, 7).mT
    whole = MXFP4.round(weight.contiguous())
    monkeypatch.setattr(mxfp4, "_CPU_BATCH" if weight.is_cpu else "_BATCH", 4 * 96)
    assert torch.equal(MXFP4.round(weight), whole)


def test_a_rank_without_experts_packs_nothing():
    assert MXFP4.round(normal(0, 8, 64)).shape == (0, 8, 64)


def times(x, stack, tile=None, gated=False):
    """Each row of x times the last expert of the stack."""
    router = torch.ones(len(stack), x.shape[1], device=DEVICE)
    routes = free(len(x), 1).fill_(len(stack) - 1)
    routing = route(x, router, routes, ints(range(len(x))), Gating())
    return experts.grouped_gemm(x, routing, stack, ExpertExtras(), gated=gated, tile=tile)[:, 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "depth", [64, *(pytest.param(d, marks=pytest.mark.slow) for d in (32, 128, 256))]
)
def test_the_kernel_unpacks_every_code_and_scale_exactly_wherever_it_is_in_a_row(dtype, depth):
    scales = torch.randperm(2 * 60 * 9).view(2, 60, 9) % 255
    scales = scales % 40 + 103 if dtype == torch.float16 else scales
    weight = published(torch.randint(16, (2, 60, 9, 32)), scales, dtype)
    x = torch.eye(288, device=DEVICE, dtype=dtype)
    tile = Tile(32 if DEVICE == "cuda" else 256, 64, depth, 4, 2, swap=True, tma=True)
    assert torch.equal(times(x, MXFP4.pack(weight).values, tile), weight[1].T)


@pytest.mark.parametrize("gated", [False, True])
def test_the_kernel_has_the_bits_of_the_rounded_weights_at_the_width_of_gpt_oss(gated):
    x, weight = normal(3, 2880), normal(2, 32 * (1 + gated), 2880, std=0.02)
    tile = Tile(16, 32, 256, 4, 2, swap=True, tma=True)
    expected = times(x, MXFP4.round(weight), tile, gated)
    assert torch.equal(times(x, MXFP4.pack(weight).values, tile, gated), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
def test_every_tile_has_the_bits_of_the_rounded_weights(gated):
    x, weight = normal(300, 2880), normal(2, 2880 * (1 + gated), 2880, std=0.02)
    expected, values = times(x, MXFP4.round(weight), gated=gated), MXFP4.pack(weight).values
    gemm, gpu = Gemm(2880, 2880, gated, 32, 4, MXFP4), current_gpu()
    for tile in {t for rows in ROW_BUCKETS for t in candidates(gemm, rows, gpu) if t.stages == 3}:
        assert torch.equal(times(x, values, tile, gated), expected), tile
