import pytest
import torch

from sampler_kernels.formats import EXPERT_FORMATS, format_named, format_stored_as


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", EXPERT_FORMATS)
def test_a_format_stores_what_it_declares_and_packs_each_row_alone(name, dtype):
    expert_format, weight = format_named(name), torch.randn(3, 8, 256).to(dtype)
    packed = expert_format.pack(weight)
    layout = [([3, 8, *row], kind) for row, kind in expert_format.row_layout(256, dtype)]
    assert [(list(part.shape), part.dtype) for part in packed.tensors()] == layout
    assert packed.values.nbytes == weight.numel() * expert_format.bytes_per_weight
    assert format_stored_as(packed.values.dtype) is expert_format

    rounded = expert_format.round(weight)
    assert torch.equal(rounded, weight) == expert_format.lossless
    assert torch.equal(expert_format.round(rounded), rounded)
    assert torch.equal(expert_format.round(weight[1, 2:3]), rounded[1, 2:3])
