import pytest
import torch

from sampler_kernels import norm_ref, rope_ref
from sampler_kernels.operands import PAGE, HeadNorms, Mix
from sampler_kernels.variants import Rotation
from tests.kernels.operands import DTYPES, assert_close, ints, normal

add_norm = pytest.importorskip("sampler_kernels.norm").add_norm
combine = pytest.importorskip("sampler_kernels.combine").combine
rope_and_store = pytest.importorskip("sampler_kernels.rope").rope_and_store


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["none", "tensor", "mix", "centered"])
def test_add_norm_matches_float64(dtype, kind):
    residual, weight = normal(5, 200, dtype=dtype), normal(200, dtype=dtype)
    terms, gates = normal(5, 3, 200, dtype=dtype), normal(5, 3, dtype=torch.float32)
    delta, wide = {
        "none": (None, None),
        "centered": (None, None),
        "tensor": (terms[:, 0], terms[:, 0].double()),
        "mix": (Mix(terms, gates), Mix(terms.double(), gates)),
    }[kind]
    settings = 1e-6, 0.22, kind == "centered"
    expected = norm_ref.add_norm(residual.double(), wide, weight.double(), *settings)
    for actual, wanted in zip(add_norm(residual, delta, weight, *settings), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [64, 1024, 2048, 2880])
def test_the_fused_norm_has_the_bits_of_its_steps(hidden):
    residual, weight = normal(4096, hidden), normal(hidden)
    mix = Mix(normal(4096, 8, hidden), normal(4096, 8, dtype=torch.float32))
    summed, normed = add_norm(residual, mix, weight, 1e-6, 0.22)
    assert torch.equal(summed, residual + combine(mix) * 0.22)
    assert torch.equal(normed, add_norm(summed, None, weight, 1e-6)[1])
    shared = normal(4096, hidden)
    fused = add_norm(residual, mix, weight, 1e-6, 0.22, shared=shared)
    apart = add_norm(residual, combine(mix) + shared, weight, 1e-6, 0.22)
    assert all(map(torch.equal, fused, apart))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("width", "first"), [(1344, 768), (1340, 768), (1344, 3)])
def test_a_slice_of_columns_has_the_bits_of_its_copy(request, device, width, first):
    if device == "cpu":
        request.getfixturevalue("interpreter")
    columns, weight = normal(3 if device == "cpu" else 4096, width)[:, first:][:, :512], normal(512)
    normed, expected = (add_norm(x, None, weight, 1e-6)[1] for x in (columns, columns.contiguous()))
    assert torch.equal(normed, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("norm", "rotation", "share"),
    [
        (None, Rotation(), 1),
        ("head", Rotation(), 1),
        ("all", Rotation(), 1),
        ("head", Rotation(norm_after=True), 0.25),
        ("centered", Rotation(), 0.25),
        ("gainless", Rotation(interleaved=True, norm_after=True), 1),
        (None, Rotation(rotate=False, temperature=(6, 0.1)), 1),
    ],
)
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 32), (21, 3, 80)])
def test_rope_and_the_kv_write_match_float64(dtype, norm, rotation, share, heads, kv_heads, dim):
    qkv = normal(4, (heads + 2 * kv_heads) * dim, dtype=dtype)
    cos_sin = normal(99, int(dim * share), dtype=dtype)
    positions, slots = ints([0, 98, 5, 5]), ints([PAGE - 1, PAGE, -1, 3 * PAGE - 1])
    gains = [
        normal(dim * (count if norm == "all" else 1), dtype=dtype) for count in (heads, kv_heads)
    ]
    cache = normal(2, 3, kv_heads, PAGE, dim, dtype=dtype)
    wide_cache, wide_gains = cache.double(), [gain.double() for gain in gains]
    if norm == "gainless":
        gains = wide_gains = None, None
    wide_norms = norm and HeadNorms(*wide_gains, 1e-6, norm == "centered")

    queries = rope_and_store(
        qkv,
        positions,
        slots,
        cos_sin,
        norm and HeadNorms(*gains, *wide_norms[2:]),
        *cache,
        rotation,
    )
    expected = rope_ref.rope_and_store(
        qkv.double(), positions, slots, cos_sin.double(), wide_norms, *wide_cache, rotation
    )
    assert_close(queries, expected)
    assert_close(cache.view(-1, dim), wide_cache.view(-1, dim))
