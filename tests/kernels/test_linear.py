from dataclasses import replace

import pytest
import torch

from sampler_kernels import linear_ref
from sampler_kernels.tiles import Tile
from tests.kernels.operands import DTYPES, assert_close, normal

linear = pytest.importorskip("sampler_kernels.linear").linear

TILES = [Tile(16, 64, 128, 4, 3, swap=True), Tile(16, 16, 256, 4, 3), Tile(128, 128, 64, 8, 3)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "cols", "depth", "gated"),
    [(1, 211, 64, False), (37, 80, 200, True), (600, 32, 32, False)],
)
def test_product_matches_float64(dtype, rows, cols, depth, gated):
    x, weight = (
        normal(rows, depth, dtype=dtype),
        normal(cols * (1 + gated), depth, dtype=dtype, std=0.1),
    )
    bias = None if gated else normal(cols, dtype=dtype)
    wide_bias = None if gated else bias.double()
    expected = linear_ref.linear(x.double(), weight.double(), wide_bias, gated=gated, scale=0.5)
    assert_close(linear(x, weight, bias, gated=gated, scale=0.5), expected)


@pytest.mark.parametrize("tile", TILES)
def test_every_kind_of_tile_covers_a_ragged_product(tile):
    x, weight = normal(290, 136), normal(24, 136)
    out = linear(x, weight, tile=tile, dtype=torch.float32)
    assert_close(out, x.double() @ weight.double().T)


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
def test_a_row_has_the_same_bits_in_any_batch_and_tile(gated):
    x, weight = normal(3000, 4096), normal(2048, 4096, std=0.02)
    whole = linear(x, weight, gated=gated)
    for rows in (1, 17, 200):
        assert torch.equal(linear(x[-rows:], weight, gated=gated), whole[-rows:])
    for tile in (*TILES, replace(TILES[0], tma=True), replace(TILES[2], tma=True)):
        assert torch.equal(linear(x, weight, gated=gated, tile=tile), whole)
