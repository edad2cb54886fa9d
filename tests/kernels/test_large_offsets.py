"""Operands of more than 2**31 elements, whose last elements a 32-bit offset would miss."""

import pytest
import torch

from sampler_kernels import attention_ref, rope_ref
from sampler_kernels.operands import PAGE
from sampler_kernels.variants import Rotation
from tests.kernels.operands import assert_close, attend, ints, normal
from tests.kernels.test_attention import attention
from tests.kernels.test_experts import free, layer, reference_layer, run_layer
from tests.kernels.test_linear import linear
from tests.kernels.test_norm_and_rope import add_norm, rope_and_store

# One after the other, since each takes up to 20 GiB.
pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large-offsets")]


def test_the_last_expert():
    x, (router, gate_up, down) = normal(3, 2048), layer(520, 2048, 2048)
    assert down.numel() > 2**31
    out, _ = run_layer(x, (router, gate_up, down), ints([[519]] * 3, torch.int16))
    assert_close(out, reference_layer(x, (router[-1:], gate_up[-1:], down[-1:]), free(3, 1)))


def test_the_last_token():
    x, weights, gain = normal(2**20 + 8, 2048), layer(4, 2048, 64), normal(2048)
    tail = x[-4:].clone()
    assert_close(
        run_layer(x, weights, free(len(x), 1))[0][-4:], reference_layer(tail, weights, free(4, 1))
    )
    assert torch.equal(add_norm(x, None, gain, 1e-6)[1][-4:], add_norm(tail, None, gain, 1e-6)[1])
    assert_close(linear(x, weights[1][0])[-4:], tail.double() @ weights[1][0].double().T)
    assert_close(linear(tail, x)[:, -4:], tail.double() @ tail.double().T)


def test_the_last_page():
    pages = 2**31 // (4 * PAGE * 128) + 2
    cache, qkv, cos_sin = normal(2, pages, 4, PAGE, 128), normal(70, 16 * 128), normal(70, 128)
    small, positions = cache[:, -2:].double(), ints(range(70))
    queries = rope_and_store(
        qkv, positions, positions + (pages - 2) * PAGE, cos_sin, None, *cache, Rotation()
    )
    wide = rope_ref.rope_and_store(
        qkv.double(), positions, positions, cos_sin.double(), None, *small, Rotation()
    )
    out = attend(attention, queries, *cache, [(0, 70, [pages - 2, pages - 1], 70)])
    assert_close(out, attend(attention_ref, wide, *small, [(0, 70, [0, 1], 70)]))
