"""Tile shapes for GEMMs: from a tuned table where there is one, else by rule.

A tile changes speed only. Every GEMM accumulates along its inner dimension in order, so all
tiles give the same bits.
"""

import json
import os
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from sampler_kernels.formats.base import UNQUANTIZED, ExpertFormat

TABLE_VERSION = 1
ROW_BUCKETS = (1, 4, 16, 32, 64, 96, 128, 192, 256, 384, 512, 2048, 8192)
"""A token count is rounded up to one of these, or down to the last, to choose its tile."""
_FINE_BUCKETS = 96, 192, 384
"""Each has a tile of its own only where a table gives one, and otherwise the next bucket's."""


@dataclass(frozen=True)
class Tile:
    rows: int
    """Tokens."""
    cols: int
    """Output features."""
    depth: int
    """Of the inner (K) dimension, in one step of the loop."""
    warps: int
    stages: int
    swap: bool = False
    """Swap-AB: tensor cores need 64 rows on the left, so the weights go there, not the tokens."""
    tma: bool = False
    halve: bool = False
    """An expert's last tile runs with half the rows, if those hold what is left of its tokens."""

    def shared_bytes(self, gemm: "Gemm") -> int:
        return int(self.stages * self.depth * (2 * self.rows + self.cols * gemm.bytes_per_output))

    def tensor_columns(self, gemm: "Gemm") -> int:
        """An upper bound on a program's share of Blackwell's tensor memory.

        A column has 128 lanes of 32 bits. The memory holds the accumulators, and weights that
        were unpacked in registers. It is allocated in powers of two.
        """
        left, right = (self.cols, self.rows) if self.swap else (self.rows, self.cols)
        if left < 64:  # Too few rows for the instructions that use it.
            return 0
        unpacked = self.depth // 2 if gemm.format.quantized else 0
        columns = (1 + gemm.gated) * -(-left // 128) * (right + unpacked)
        return max(32, 1 << (columns - 1).bit_length())


class Gemm(NamedTuple):
    """[tokens, depth] times [cols, depth] transposed; two such weights if gated."""

    cols: int
    depth: int
    gated: bool = False
    experts: int = 1
    top_k: int = 1
    format: ExpertFormat = UNQUANTIZED

    @property
    def bytes_per_output(self) -> float:
        """Bytes of weights read for one output column and one step of depth."""
        return (1 + self.gated) * self.format.bytes_per_weight

    def __str__(self) -> str:
        """The key in tuning tables."""
        routed = f" top {self.top_k} of {self.experts}" if self.experts > 1 else ""
        stored_as = f" {self.format.name}" if self.format.quantized else ""
        return f"{self.depth} to {self.cols}{' gated' * self.gated}{routed}{stored_as}"


class Gpu(NamedTuple):
    name: str
    multiprocessors: int
    shared_bytes: int
    tensor_columns: int = 0
    """Of tensor memory, in each multiprocessor; 0 if there is none."""

    def resident_programs(self, tile: Tile, gemm: Gemm) -> int:
        """How many programs a multiprocessor's memories hold at once."""
        count = self.shared_bytes // tile.shared_bytes(gemm)
        if self.tensor_columns and (columns := tile.tensor_columns(gemm)):
            return min(count, self.tensor_columns // columns)
        return count


Table = dict[str, dict[int, Tile]]
"""Tiles by GEMM and row bucket."""


class TableError(ValueError):
    """A tuning table cannot be used."""


@cache
def current_gpu() -> Gpu:
    if not torch.cuda.is_available():
        return Gpu("none", 132, 64 * 1024)
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    shared = getattr(device, "shared_memory_per_block_optin", 64 * 1024)
    # Blackwell's consumer cards, of capability 12, have no tensor memory.
    columns = 512 if device.major in (10, 11) and not torch.version.hip else 0
    return Gpu(device.name, device.multi_processor_count, shared, columns)


def row_bucket(tokens: int) -> int:
    return ROW_BUCKETS[min(bisect_left(ROW_BUCKETS, tokens), len(ROW_BUCKETS) - 1)]


@cache
def choose_tile(gemm: Gemm, bucket: int, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return Tile(32, 32, 32, warps=4, stages=2)
    gpu, tuned = current_gpu(), active_table().get(str(gemm), {}).get(bucket)
    if not tuned and bucket in _FINE_BUCKETS:
        return choose_tile(gemm, row_bucket(bucket + 1), dtype)
    if tuned and 0 < gpu.tensor_columns < tuned.tensor_columns(gemm):
        raise TableError(
            f"the tuning table {table_paths(gpu)[1]} has {tuned} for {gemm}, "
            f"which needs more than the GPU's {gpu.tensor_columns} columns of tensor memory"
        )
    return tuned or min(
        candidates(gemm, bucket, gpu), key=lambda tile: estimated_seconds(gemm, bucket, tile, gpu)
    )


def candidates(gemm: Gemm, tokens: int, gpu: Gpu) -> Iterator[Tile]:
    """The tiles worth trying, all of which fit the GPU."""
    load = tokens * gemm.top_k / gemm.experts
    most, quantized = min(tokens, load + 3 * load**0.5), gemm.format.quantized
    for rows in (16, 32, 64, 128):
        if not min(load, 256) / 4 <= rows < max(2 * most, 17):
            continue
        shapes = [
            (64, 64, True),
            (64, 128, True),
            (64, 256, True),
            (128, 64, True),
            (128, 128, True),
        ]
        if gemm.experts == 1 or tokens <= 4:
            shapes += [(16, 256, False), (32, 256, False), (32, 128, False)]
        if rows >= 64:
            shapes += [(64, 64, False), (64, 128, False), (128, 64, False), (256, 64, False)]
        if quantized:  # Unpacked in registers, so the weights must be the left operand: swap-AB.
            shapes = [*shapes[:5], (256, 64, True)]
        if gemm.format.bytes_per_weight < 1:
            shapes = [shape for shape in shapes if _suits_4_bits(gemm, gpu, rows, *shape[:2])]
        for cols, depth, swap in shapes:
            outputs = rows * cols * (1 + gemm.gated)
            if outputs > 128 * 256 or (load >= 512 and outputs < 64 * 128):
                continue
            # Unpacking overlaps best with TMA loads, and with few stages so more programs fit.
            tma = quantized and gemm.depth % 16 == 0
            for stages in (2, 3, 4) if quantized else (2, 3, 4, 6):
                tile = Tile(rows, cols, depth, _warps(outputs), stages, swap, tma)
                fits = tile.shared_bytes(gemm) <= gpu.shared_bytes - 2048
                fits = fits and gpu.resident_programs(tile, gemm) > 0
                if fits and (stages > 2 or gpu.shared_bytes < 128 * 1024):
                    yield tile


def _suits_4_bits(gemm: Gemm, gpu: Gpu, rows: int, cols: int, depth: int) -> bool:
    """Packed this small, a tile can fit shared memory and yet be too large once it is unpacked."""
    width = cols * (1 + gemm.gated)
    threads = 32 * _warps(rows * width)
    # Accumulators, unpacked weights and the addresses of inputs. The kernel needs some 50 more.
    registers = (width * (rows + depth // 2) + rows * depth // 8) // threads
    unpacked_bytes = 2 * depth * (width + rows)  # On AMD, these can pass through shared memory.
    reads_enough = depth >= 128 or rows >= 64  # Small steps need 64 bytes of a row at a time.
    return reads_enough and registers <= 200 and unpacked_bytes <= gpu.shared_bytes


def _warps(outputs: int) -> int:
    return 8 if outputs > 128 * 128 else 4


def estimated_seconds(gemm: Gemm, tokens: int, tile: Tile, gpu: Gpu) -> float:
    """A cost model: waves of programs, each bound by its loads, its arithmetic or latency."""
    used = gemm.experts * (1 - (1 - gemm.top_k / gemm.experts) ** tokens)
    load = tokens * gemm.top_k / used
    row_tiles = -(-load // tile.rows) if gemm.experts == 1 else max(1, load / tile.rows + 0.5)
    programs = used * row_tiles * -(-gemm.cols // tile.cols)
    cols = tile.cols * (1 + gemm.gated)
    step_bytes = tile.cols * gemm.bytes_per_output + 2 * min(load, tile.rows)
    loads = gemm.depth * step_bytes / 45e9
    arithmetic = 2 * gemm.depth * cols * tile.rows / (5e12 if tile.rows >= 64 else 2.5e12)
    steps = -(-gemm.depth // tile.depth)
    if gemm.format.unpack_instructions:  # Each thread also has about 130 for a step of the loop.
        per_step = cols * tile.depth * gemm.format.unpack_instructions + 130 * 32 * tile.warps
        arithmetic += steps * per_step / 2e11
    latency = 2e-6 + 0.8e-6 * steps / (tile.stages - 1)
    resident = min(4, gpu.resident_programs(tile, gemm))
    each = -(-programs // gpu.multiprocessors)
    return each * max(loads, arithmetic) + max(1, each / resident) * latency / 2


def table_paths(gpu: Gpu) -> tuple[Path, Path]:
    """The table shipped for this GPU, and the user's own, which overrides it."""
    name = gpu.name.lower().replace(" ", "-").replace("/", "-") + ".json"
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moe-sampler"
    own = Path(os.environ.get("MOE_SAMPLER_TUNING_DIR") or home)
    return Path(__file__).parent / "tables" / name, own / name


@cache
def active_table() -> Table:
    shipped, own = map(read_table, table_paths(current_gpu()))
    return {gemm: shipped.get(gemm, {}) | own.get(gemm, {}) for gemm in shipped | own}


def read_table(path: Path) -> Table:
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != TABLE_VERSION:
            raise ValueError(f"it has version {stored['version']}, not {TABLE_VERSION}")
        return {
            gemm: {int(bucket): _checked(Tile(**tile)) for bucket, tile in tiles.items()}
            for gemm, tiles in stored["tiles"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TableError(f"cannot read the tuning table {path}: {error!r}") from error


def _checked(tile: Tile) -> Tile:
    sizes = {16, 32, 64, 128, 256}
    sized = {tile.rows, tile.rows >> tile.halve, tile.cols, tile.depth} <= sizes
    if not (sized and tile.warps in (1, 2, 4, 8) and tile.stages in range(1, 17)):
        raise ValueError(f"{tile} is not a valid tile")
    return tile


def write_table(path: Path, table: Table) -> None:
    gemms = ",\n".join(
        f'"{gemm}": {{\n'
        + ",\n".join(f'  "{rows}": {json.dumps(asdict(tile))}' for rows, tile in tiles.items())
        + "\n}"
        for gemm, tiles in table.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(f'{{"version": {TABLE_VERSION}, "tiles": {{\n{gemms}\n}}}}\n')
    draft.replace(path)
