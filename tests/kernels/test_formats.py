import pytest
import torch

from sampler_kernels.formats import EXPERT_FORMATS, format_named, format_stored_as
from sampler_kernels.operands import ExpertExtras
from sampler_kernels.variants import Gating
from tests.kernels.operands import ints, normal
from tests.kernels.test_experts import free, layer, route

experts = pytest.importorskip("sampler_kernels.experts")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", EXPERT_FORMATS)
def test_a_format_stores_what_it_declares_and_packs_each_row_alone(name, dtype):
    expert_format, weight = format_named(name), (torch.randn(3, 8, 512) ** 3).to(dtype)
    packed = expert_format.pack(weight)
    layout = [([3, 8, *row], kind) for row, kind in expert_format.row_layout(512, dtype)]
    assert [(list(part.shape), part.dtype) for part in packed.tensors()] == layout
    assert packed.values.nbytes == weight.numel() * expert_format.bytes_per_weight
    assert format_stored_as(packed.values.dtype) is expert_format

    rounded = expert_format.round(weight)
    assert torch.equal(expert_format.unpack(packed, dtype), rounded)
    assert torch.equal(rounded, weight) == expert_format.lossless
    assert torch.equal(expert_format.round(rounded), rounded)
    assert torch.equal(expert_format.round(weight[1, 2:3]), rounded[1, 2:3])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("fp8", (128, 2048, 768)),
        ("bf12", (128, 2048, 768)),
        ("bf12", (32, 2880, 2880)),
        ("mxfp4", (128, 2048, 768)),
        ("mxfp4", (32, 2880, 2880)),
    ],
)
def test_a_token_has_the_bits_of_the_rounded_weights_in_any_batch(name, shape):
    expert_format, x, (router, *weights) = format_named(name), normal(4096, shape[1]), layer(*shape)
    values, scales = zip(*map(expert_format.pack, weights), strict=True)
    extras = ExpertExtras(gate_up_scales=scales[0], down_scales=scales[1])

    def terms(x, *arguments):
        routing = route(x, router, free(len(x), 8), ints(range(len(x))), Gating())
        return experts.experts(x, routing, *arguments).terms

    whole = terms(x, *map(expert_format.round, weights))
    for tokens in (1, 13, 100, 256, 500, 1024, 4096):
        assert torch.equal(terms(x[-tokens:], *values, extras), whole[-tokens:])
