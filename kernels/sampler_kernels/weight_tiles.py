"""Loads a tile of a GEMM's weights, and unpacks it from the format that it is stored in.

The dtype of `ExpertFormat.planes` tells the format. Row scales are left to the caller;
MXFP4's block scales are applied here.
"""

import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from sampler_kernels.launch import jit


@jit
def load_one_plane(
    weight: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    start: tl.tensor,
    SKIP: tl.constexpr,
    dtype: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    HOPPER: tl.constexpr,
) -> tl.tensor:
    """TILE_DEPTH inputs from `start` on, of the rows that are SKIP after `rows`.

    `rows` points to each row, or with TMA is the number of the first.
    """
    if TMA:
        tile = weight.load([rows + SKIP, start])
    else:
        tile = load_rows(rows + SKIP * DEPTH, inside, start, DEPTH, TILE_DEPTH)
    if tile.dtype == tl.int8:
        tile = _unpack_fp8(tile, dtype, HOPPER)
    return tile


@jit
def load_two_planes(
    low: tl.tensor,
    high: tl.tensor,
    expert: tl.tensor,
    first_col: tl.tensor,
    start: tl.tensor,
    dtype: tl.constexpr,
    PARTS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_COLS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    HOPPER: tl.constexpr,
) -> tl.tensor:
    """[PARTS * TILE_COLS, TILE_DEPTH]. A gated weight has two parts: gate rows, then up rows."""
    _await_products(HOPPER)
    place = (expert * PARTS, first_col, start)
    if (low.dtype if TMA else low.dtype.element_ty) == tl.uint32:
        return _load_mxfp4(
            low, high, place, dtype, PARTS, COLS, DEPTH, TILE_COLS, TILE_DEPTH, TMA, HOPPER
        )
    else:
        STRIDE: tl.constexpr = 3 * DEPTH // 8
        return _unpack_bf12(
            _load_plane(low, place, 4, STRIDE, PARTS, COLS, DEPTH, TILE_COLS, TILE_DEPTH, TMA),
            _load_plane(high, place, 8, STRIDE, PARTS, COLS, DEPTH, TILE_COLS, TILE_DEPTH, TMA),
            dtype,
            HOPPER,
        )


@jit
def load_rows(
    rows: tl.tensor, live: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    inner = start + tl.arange(0, TILE)[None, :]
    mask = live[:, None]
    if WIDTH % TILE != 0:
        mask = mask & (inner < WIDTH)
    return tl.load(rows[:, None] + inner, mask, 0)


@jit
def _load_plane(
    plane: tl.tensor,
    place: tl.tuple,
    INPUTS_PER_WORD: tl.constexpr,
    STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_COLS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    first_part, first_col, start = place
    WORDS: tl.constexpr = TILE_DEPTH // INPUTS_PER_WORD
    word = tl.multiple_of(start // INPUTS_PER_WORD, WORDS)
    if TMA:
        return plane.load([first_part, first_col, word]).reshape(PARTS * TILE_COLS, WORDS)
    else:
        index = tl.arange(0, PARTS * TILE_COLS)
        parts, cols = first_part + index // TILE_COLS, first_col + index % TILE_COLS
        rows = plane + (parts * COLS + cols).to(tl.int64) * STRIDE
        return load_rows(rows, cols < COLS, word, DEPTH // INPUTS_PER_WORD, WORDS)


@jit
def _load_mxfp4(
    codes: tl.tensor,
    scales: tl.tensor,
    place: tl.tuple,
    dtype: tl.constexpr,
    PARTS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_COLS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    HOPPER: tl.constexpr,
) -> tl.tensor:
    """Scales come in words, each for 128 inputs: Triton does not pipeline smaller loads."""
    PADDED: tl.constexpr = (DEPTH + 511) // 512 * 512
    STRIDE: tl.constexpr = DEPTH // 8 + PADDED // 128
    SPAN: tl.constexpr = 128 if TILE_DEPTH < 128 else TILE_DEPTH
    scales = _load_plane(scales, place, 128, STRIDE, PARTS, COLS, PADDED, TILE_COLS, SPAN, False)
    if TILE_DEPTH < 128:
        scales >>= place[2] % 128 // 32 * 8
    codes = _load_plane(codes, place, 8, STRIDE, PARTS, COLS, DEPTH, TILE_COLS, TILE_DEPTH, TMA)
    return _unpack_mxfp4(codes, scales, dtype, HOPPER)


@jit
def _await_products(HOPPER: tl.constexpr) -> None:
    """Hopper's products read their left operand from registers while later instructions run.

    ptxas before 13.3 may give those registers to the next tile too early. This wait prevents it.
    """
    if HOPPER and not cuda_capability_geq(10):
        tl.inline_asm_elementwise(
            "wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1
        )


@jit
def _unpack_fp8(codes: tl.tensor, dtype: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """Converts E4M3 exactly: shifts the bits into place, then multiplies to fix the exponent."""
    if HOPPER and dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            """{
            .reg .b32 pair, two_to_120;
            cvt.u32.u16 pair, $1;
            mov.b32 two_to_120, 0x7B807B80;
            prmt.b32 pair, pair, 0, 0x9180;
            shl.b32 pair, pair, 4;
            and.b32 pair, pair, 0x87F087F0;
            mul.rn.bf16x2 $0, pair, two_to_120;
            }""",
            "=r,h", [codes], tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        bits = (codes.to(tl.int16) << 7) & ~0x4000
        return (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256).to(dtype)


@jit
def _unpack_bf12(
    low: tl.tensor, high: tl.tensor, dtype: tl.constexpr, HOPPER: tl.constexpr
) -> tl.tensor:
    """From words [rows, 2 n] and [rows, n] to [rows, 8 n]. formats/bf12.py has the layout."""
    ROWS: tl.constexpr = high.shape[0]
    RUNS: tl.constexpr = high.shape[1] // 4
    halves = low.reshape(ROWS, RUNS, 2, 4).permute(0, 1, 3, 2).reshape(ROWS, 4 * RUNS, 2)
    first_low, last_low = halves.split()
    high = high.to(tl.uint32, bitcast=True)
    first = _four_bf12(first_low, high & 0x87878787, dtype, HOPPER)
    last = _four_bf12(last_low, (high << 4 | high >> 28) & 0x87878787, dtype, HOPPER)
    # [row, run, word, weight, pair, half]. Reordering these only renames registers.
    tile = tl.join(first, last).reshape(ROWS, RUNS, 4, 2, 2, 2)
    return tile.permute(0, 1, 5, 4, 2, 3).reshape(ROWS, 32 * RUNS)


@jit
def _four_bf12(
    low: tl.tensor, high: tl.tensor, dtype: tl.constexpr, HOPPER: tl.constexpr
) -> tl.tensor:
    """Joins four low bytes to their high bytes, and fixes the exponents: [..., weight, pair]."""
    if HOPPER and dtype == tl.bfloat16:
        a, b, c, d = tl.inline_asm_elementwise(
            """{
            .reg .b32 pair, two_to_112;
            mov.b32 two_to_112, 0x77807780;
            prmt.b32 pair, $4, $5, 0x5140;
            mul.rn.bf16x2 pair, pair, two_to_112;
            mov.b32 {$0, $1}, pair;
            prmt.b32 pair, $4, $5, 0x7362;
            mul.rn.bf16x2 pair, pair, two_to_112;
            mov.b32 {$2, $3}, pair;
            }""",
            "=h,=h,=h,=h,r,r", [low, high], (tl.bfloat16,) * 4, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        a, b = _one_bf12(low, high, dtype), _one_bf12(low >> 8, high >> 8, dtype)
        c, d = _one_bf12(low >> 16, high >> 16, dtype), _one_bf12(low >> 24, high >> 24, dtype)
    return tl.join(tl.join(a, b), tl.join(c, d))


@jit
def _one_bf12(low: tl.tensor, high: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Moved to float16's places, a code's fields have the right exponent bias."""
    bits = (high & 0x80) << 8 | (high & 0x7) << 11 | (low & 0xFF) << 3
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(dtype)


@jit
def _unpack_mxfp4(
    codes: tl.tensor, scales: tl.tensor, dtype: tl.constexpr, HOPPER: tl.constexpr
) -> tl.tensor:
    """From words [rows, 4 n] and n bytes of scales to [rows, 32 n]. See formats/mxfp4.py."""
    ROWS: tl.constexpr = codes.shape[0]
    BLOCKS: tl.constexpr = codes.shape[1] // 4
    codes = codes.reshape(ROWS, BLOCKS, 4)
    factors = _mxfp4_factors(scales, BLOCKS, HOPPER)[:, :, None]
    a = _two_mxfp4(codes, factors, dtype, HOPPER)
    b = _two_mxfp4(codes << 3, factors, dtype, HOPPER)
    c = _two_mxfp4(codes << 6, factors, dtype, HOPPER)
    # The last code's bits need three different shifts, which one multiplication does.
    d = _two_mxfp4((codes >> 10 & 0x001B001B) * 0x1084, factors, dtype, HOPPER)
    # [row, block, word, weight, pair % 2, pair // 2]. Reordering these only renames registers.
    tile = tl.join(tl.join(a, b), tl.join(c, d))
    return tile.permute(0, 1, 5, 4, 2, 3).reshape(ROWS, 32 * BLOCKS)


@jit
def _mxfp4_factors(scales: tl.tensor, BLOCKS: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """[rows, BLOCKS]: the bits of the bfloat16 that has each byte as its exponent."""
    first, third = _halves(scales << 7 & 0x7F807F80, HOPPER)
    second, fourth = _halves(scales >> 1 & 0x7F807F80, HOPPER)
    if BLOCKS == 1:
        factors = first
    elif BLOCKS == 2:
        factors = tl.join(first, second)
    else:
        factors = tl.join(tl.join(first, third), tl.join(second, fourth))
    return factors.reshape(scales.shape[0], BLOCKS)


@jit
def _halves(words: tl.tensor, HOPPER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and high 16 bits. A `mov` is free: a multiplication can read either half."""
    if HOPPER:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.uint16,) * 2, is_pure=True, pack=1
        )
    else:
        low, high = words.to(tl.uint16), (words >> 16).to(tl.uint16)
    return low, high


@jit
def _two_mxfp4(
    pair: tl.tensor, factors: tl.tensor, dtype: tl.constexpr, HOPPER: tl.constexpr
) -> tl.tensor:
    """Scales the code in each half of a word: [..., weight].

    That takes two multiplications, both exact, because the product of their factors can overflow.
    """
    pair &= 0x81C081C0
    if HOPPER:  # bfloat16 holds every result exactly, so it serves the other dtypes too.
        a, b = tl.inline_asm_elementwise(
            """{
            .reg .b32 pair, two_to_125, factors;
            mov.b32 two_to_125, 0x7E007E00;
            mov.b32 factors, {$3, $3};
            mul.rn.bf16x2 pair, $2, two_to_125;
            mul.rn.bf16x2 pair, pair, factors;
            mov.b32 {$0, $1}, pair;
            }""",
            "=h,=h,r,h", [pair, factors], (tl.bfloat16,) * 2, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        wide = (factors.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        a = (pair << 16).to(tl.float32, bitcast=True) * 2.0**125 * wide
        b = (pair & 0xFFFF0000).to(tl.float32, bitcast=True) * 2.0**125 * wide
    return tl.join(a.to(dtype), b.to(dtype))
