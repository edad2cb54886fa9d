from dataclasses import replace

import pytest
import torch

from sampler_kernels import combine_ref, experts_ref, router_ref
from sampler_kernels.backends import select_kernels
from sampler_kernels.formats import EXPERT_FORMATS, format_named
from sampler_kernels.operands import ClampedSwiglu, ExpertExtras, Mix
from sampler_kernels.tiles import Tile
from sampler_kernels.variants import Gating
from tests.kernels.operands import DEVICE, DTYPES, HALF, assert_close, ints, normal

route = pytest.importorskip("sampler_kernels.router").route
experts = pytest.importorskip("sampler_kernels.experts").experts
grouped_gemm = pytest.importorskip("sampler_kernels.experts").grouped_gemm
combine = pytest.importorskip("sampler_kernels.combine").combine


def free(tokens, top_k):
    return torch.full((tokens, top_k), -1, dtype=torch.int16, device=DEVICE)


def layer(count, hidden, inner, dtype=HALF):
    return (
        normal(count, hidden, dtype=torch.float32, std=hidden**-0.5),
        normal(count, 2 * inner, hidden, dtype=dtype, std=hidden**-0.5),
        normal(count, hidden, inner, dtype=dtype, std=inner**-0.5),
    )


def run_layer(x, weights, routes, slots=None, local_ids=None, dtype=None):
    router, gate_up, down = weights
    slots = ints(range(len(x))) if slots is None else slots
    routing = route(x, router, routes, slots, Gating(), local_ids=local_ids)
    return combine(experts(x, routing, gate_up, down), dtype), routing


def reference_layer(x, weights, routes):
    router, gate_up, down = (weight.double() for weight in weights)
    routing = router_ref.route(x.double(), router, routes, ints(range(len(x))), Gating())
    return combine_ref.combine(experts_ref.experts(x.double(), routing, gate_up, down))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("gating", "biased"),
    [
        (Gating(), False),
        (Gating(renormalize=False), True),
        (Gating(sigmoid=True, renormalize=False), False),
        (Gating(sigmoid=True, scale=2.5, groups=5, top_groups=2), True),
    ],
)
def test_router_matches_float64(dtype, gating, biased):
    x, weight = normal(19, 328, dtype=dtype), normal(60, 328, dtype=torch.float32, std=0.05)
    bias = normal(60, dtype=torch.float32, std=0.2) if biased else None
    routes, expected_routes, slots = free(19, 6), free(19, 6), ints(range(19))
    routes[3] = expected_routes[3] = ints([59, 0, 7, 8, 9, 2])
    routing = route(x, weight, routes, slots, gating, bias)
    expected = router_ref.route(x, weight.double(), expected_routes, slots, gating, bias)
    assert torch.equal(routes, expected_routes)
    assert torch.equal(routing.experts, expected.experts)
    assert_close(routing.gates, expected.gates)


def test_router_weights_that_differ_below_half_precision_decide_the_route():
    weight = torch.ones(4, 64, device=DEVICE)
    weight[2] += 2**-16
    routes = free(1, 1)
    route(torch.ones(1, 64, dtype=HALF, device=DEVICE), weight, routes, ints([0]), Gating())
    assert routes.item() == 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "count", "top_k"), [(1, 8, 8), (41, 5, 3)])
def test_layer_matches_float64(dtype, tokens, count, top_k):
    x, weights = normal(tokens, 72, dtype=dtype), layer(count, 72, 40, dtype)
    out, _ = run_layer(x, weights, free(tokens, top_k))
    assert_close(out, reference_layer(x, weights, free(tokens, top_k)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["biased and clamped", "scaled input", "fp8", "bf12", "mxfp4"])
def test_experts_with_extras_match_float64(dtype, kind):
    hidden, inner = (160, 96) if kind in ("bf12", "mxfp4") else (80, 48)
    x, (router, *weights) = normal(21, hidden, dtype=dtype), layer(5, hidden, inner, dtype)
    biases = [normal(*weight.shape[:2], dtype=dtype) for weight in weights]
    extras = ExpertExtras(*biases, activation=ClampedSwiglu(1.702, 1.5))
    if kind == "scaled input":
        extras = ExpertExtras(scale_input=True)
    elif kind in EXPERT_FORMATS:
        weights, scales = zip(*map(format_named(kind).pack, weights), strict=True)
        extras = extras._replace(gate_up_scales=scales[0], down_scales=scales[1])
    routing = route(x, router, free(21, 2), ints([0] * 20 + [-1]), Gating())
    wide = weights if kind in EXPERT_FORMATS else [weight.double() for weight in weights]
    expected = combine_ref.combine(experts_ref.experts(x.double(), routing, *wide, extras))
    assert_close(combine(experts(x, routing, *weights, extras)), expected)


@pytest.mark.parametrize("name", ["auto", "bf12", "mxfp4"])
def test_a_halved_last_tile_leaves_out_no_token(name):
    counts = [1, 16, 17, 0, 32, 33, 48, 49]
    routes = ints(range(8), torch.int16).repeat_interleave(ints(counts))[:, None]
    x, (router, gate_up, _) = normal(len(routes), 64), layer(8, 64, 32)
    routing = route(x, router, routes, ints(range(len(x))), Gating())
    values, scales = format_named(name).pack(gate_up)
    extras, tile = ExpertExtras(gate_up_scales=scales), Tile(32, 32, 64, 4, 2, True, halve=True)
    out = grouped_gemm(x, routing, values, extras, gated=True, tile=tile)
    own = format_named(name).round(gate_up).double()[routes[:, 0].long()]
    gate, up = (own @ x.double()[..., None]).mT.chunk(2, -1)
    assert_close(out, gate * gate.sigmoid() * up)


def test_one_expert_can_take_every_token():
    x, weights, routes = normal(70, 64), layer(4, 64, 32), ints([[3]] * 70, torch.int16)
    assert_close(run_layer(x, weights, routes)[0], reference_layer(x, weights, routes))


def test_padding_reaches_no_expert_and_nan_harms_no_neighbour():
    x, weights, routes = normal(5, 64), layer(6, 64, 32), free(5, 2)
    x[1] = x[4] = torch.nan
    out, routing = run_layer(x, weights, routes, slots=ints([0, 1, 2, -1, -1]))
    assert routing.counts.sum() == 3 * 2
    assert 0 <= routes[1].min() < routes[1].max() < 6
    assert out[1].isnan().all() and (out[3:] == 0).all()
    assert_close(out[[0, 2]], reference_layer(x[[0, 2]], weights, free(2, 2)))


def test_sums_over_devices_equal_the_sum_on_one_even_when_a_device_gets_nothing():
    x, (router, gate_up, down) = normal(9, 64), layer(7, 64, 32)
    routes = torch.stack([torch.randperm(6)[:4] for _ in x]).to(DEVICE, torch.int16)
    whole, _ = run_layer(x, (router, gate_up, down), routes, dtype=torch.float64)
    total = torch.zeros_like(whole)
    for held in ([4, 0], [6], [5, 1, 2, 3]):
        local_ids = ints([held.index(e) if e in held else -1 for e in range(7)])
        weights = router, gate_up[held], down[held]
        total += run_layer(x, weights, routes, local_ids=local_ids, dtype=torch.float64)[0]
    assert torch.equal(total, whole)


def test_combine_is_the_same_in_any_order_across_all_magnitudes():
    terms = normal(8, 8, 256, dtype=torch.float32) * 2.0 ** torch.randint(-60, 16, (8, 8, 256)).to(
        DEVICE
    )
    gates, order = normal(8, 8, dtype=torch.float32), torch.randperm(8)
    exact = combine(Mix(terms, gates), torch.float64)
    assert torch.equal(exact, combine(Mix(terms[:, order], gates[:, order]), torch.float64))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "top_k", "hidden", "inner"), [(128, 8, 2048, 768), (60, 6, 1024, 1408)]
)
def test_a_token_has_the_same_bits_in_any_batch(count, top_k, hidden, inner):
    x, weights, routes = normal(4096, hidden), layer(count, hidden, inner), free(4096, top_k)
    whole, _ = run_layer(x, weights, routes)
    assert_close(whole[:64], reference_layer(x[:64], weights, routes[:64]))
    for tokens in (1, 13, 256, 500, 1024):
        own = free(tokens, top_k)
        assert torch.equal(run_layer(x[-tokens:], weights, own)[0], whole[-tokens:])
        assert torch.equal(own, routes[-tokens:])


@pytest.mark.gpu
def test_a_bias_rounds_alike_in_tiles_that_take_the_whole_depth_at_once():
    x, router = normal(4096, 64), layer(6, 64, 48)[0]
    routing = route(x, router, free(4096, 2), ints([0] * 4096), Gating())
    weight, extras = normal(6, 256, 64), ExpertExtras(down_bias=normal(6, 256))
    tiles = Tile(16, 16, 64, 4, 3), Tile(16, 64, 64, 4, 3, swap=True), Tile(64, 64, 32, 4, 3)
    first, *others = (grouped_gemm(x, routing, weight, extras, gated=False, tile=t) for t in tiles)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["grouped-mm", "deepgemm"])
def test_a_library_matches_float64_and_skips_padding(name):
    if name == "deepgemm":
        pytest.importorskip("deep_gemm")
    library, weights = select_kernels(torch.device(DEVICE), HALF, name).moe, layer(8, 256, 128)
    for tokens in 2, 47, 700:  # From experts without a token to more than a tile of them.
        x, slots = normal(tokens + 3, 256), ints([0] * tokens + [-1] * 3)
        routing = route(x, weights[0], free(len(x), 2), slots, Gating())
        out = combine(library.experts(x, replace(routing, pairs=None), *weights[1:]))
        assert_close(out[:tokens], reference_layer(x[:tokens], weights, free(tokens, 2)))
