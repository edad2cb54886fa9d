import json
from pathlib import Path

import pytest
import torch

from sampler_kernels import tiles
from sampler_kernels.formats import EXPERT_FORMATS, format_named
from sampler_kernels.formats.fp8 import FP8
from sampler_kernels.tiles import ROW_BUCKETS, Gemm, Gpu, TableError, Tile

VERSION_1 = Path(__file__).parent / "tuning-table-v1.json"
H100 = Gpu("NVIDIA H100 80GB HBM3", 132, 227 * 1024)


@pytest.fixture
def own_table(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_SAMPLER_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(tiles, "current_gpu", lambda: H100)
    monkeypatch.setattr(tiles, "active_table", tiles.active_table.__wrapped__)
    monkeypatch.setattr(tiles, "choose_tile", tiles.choose_tile.__wrapped__)
    return tiles.table_paths(H100)[1]


def test_a_version_1_table_opens_and_overrides_the_shipped_one_tile_by_tile(own_table):
    gemm = Gemm(768, 2048, gated=True, experts=128, top_k=8)
    shipped = tiles.read_table(tiles.table_paths(H100)[0])[str(gemm)]
    tiles.write_table(own_table, tiles.read_table(VERSION_1))
    assert tiles.choose_tile(gemm, 16, torch.bfloat16) == Tile(32, 16, 64, 2, 2, False, True)
    assert tiles.choose_tile(gemm, 256, torch.bfloat16) == shipped[256]


def test_a_table_without_the_fine_buckets_still_covers_their_token_counts(own_table):
    gemm, small, large = Gemm(64, 64), Tile(16, 64, 64, 4, 2), Tile(64, 64, 64, 4, 2)

    def chosen():
        buckets = map(tiles.row_bucket, (129, 192, 193, 256))
        return [tiles.choose_tile(gemm, bucket, torch.bfloat16) for bucket in buckets]

    tiles.write_table(own_table, {str(gemm): {256: large}})
    assert chosen() == [large] * 4
    tiles.write_table(own_table, {str(gemm): {192: small, 256: large}})
    assert chosen() == [small, small, large, large]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ('"rows": 32', '"rows": 33', "not a valid tile"),
        ('"rows": 32', '"rows": 16, "halve": true', "not a valid tile"),
        ('"stages": 2', '"stages": "2"', "not a valid tile"),
        ('"rows"', '"lines"', "lines"),
        ('"tiles"', '"tile"', "tiles"),
        ("}", "", "delimiter"),
    ],
)
def test_a_bad_table_is_refused_by_name(own_table, old, new, message):
    own_table.write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(TableError, match=f"{own_table.name}.*{message}"):
        tiles.choose_tile(Gemm(64, 64), 1, torch.bfloat16)


@pytest.mark.parametrize("shared_kib", [64, 99, 227])
@pytest.mark.parametrize("experts", [1, 8, 512])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", EXPERT_FORMATS)
def test_every_product_has_a_tile_that_fits(shared_kib, experts, gated, name):
    gemm, gpu = (
        Gemm(1408, 2880, gated, experts, min(experts, 4), format_named(name)),
        Gpu("", 80, shared_kib << 10),
    )
    for bucket in ROW_BUCKETS:
        sizes = [tile.shared_bytes(gemm) for tile in tiles.candidates(gemm, bucket, gpu)]
        assert sizes and max(sizes) <= gpu.shared_bytes


def test_tile_choice_respects_tensor_memory(own_table, monkeypatch):
    gemm, b200 = Gemm(768, 2048, True, 128, 8, FP8), Gpu("B200", 148, 227 * 1024, 512)
    # Triton gives this tile all 512 columns, though two programs' shared memory would fit.
    wide = Tile(128, 128, 64, 8, 3, swap=True, tma=True)
    assert (H100.resident_programs(wide, gemm), b200.resident_programs(wide, gemm)) == (2, 1)
    assert wide in tiles.candidates(gemm, 8192, b200)
    assert wide not in tiles.candidates(gemm, 8192, b200._replace(tensor_columns=256))

    monkeypatch.setattr(tiles, "current_gpu", lambda: b200)
    too_wide = Tile(256, 128, 64, 8, 2, swap=True)
    tiles.write_table(tiles.table_paths(b200)[1], {str(gemm): {16: too_wide}})
    with pytest.raises(TableError, match=r"b200\.json.*512 columns of tensor memory"):
        tiles.choose_tile(gemm, 16, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("expert_dtype", ["auto", "bf12", "mxfp4"])
def test_tune_stores_a_table_that_serving_reads(tmp_path, monkeypatch, expert_dtype):
    from sampler.cli.main import main
    from tests.tiny import sizes_for, tiny_model

    monkeypatch.setenv("MOE_SAMPLER_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(tiles, "ROW_BUCKETS", (16,))
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    tiny_model("mixtral", **sizes_for(expert_dtype)).config.save_pretrained(tmp_path)
    assert main(["tune", str(tmp_path), "--breadth", "1", "--expert-dtype", expert_dtype]) == 0
    path = tiles.table_paths(tiles.current_gpu())[1]
    assert json.loads(path.read_text())["version"] == 1
    table = tiles.read_table(path)
    assert len(table) == 5
    assert sum(gemm.endswith(expert_dtype) for gemm in table) == 2 * (expert_dtype != "auto")
