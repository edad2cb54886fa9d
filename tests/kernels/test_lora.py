"""LoRA terms in mixed batches: their values, and bits that depend on nothing but the adapter."""

import pytest
import torch

from sampler_kernels import combine_ref, experts_ref, linear_ref, lora_ref
from sampler_kernels.backends import select_kernels
from sampler_kernels.formats import EXPERT_FORMATS, format_named
from sampler_kernels.formats.base import Packed
from sampler_kernels.lora_operands import ExpertAdapters, Factors, Lora
from sampler_kernels.operands import ExpertExtras
from sampler_kernels.variants import Gating
from tests.kernels.operands import DEVICE, HALF, assert_close, ints, normal


@pytest.fixture(scope="module")
def kernels():
    return select_kernels(torch.device(DEVICE), HALF, "triton", "triton")


def random_adapter(experts, inputs, sizes, ranks):
    """Factors for each part, or None where the rank is 0."""
    return [
        Factors(
            normal(experts, rank, inputs, std=inputs**-0.5),
            normal(experts, rank, size, std=rank**-0.5),
            0.7 + part,
        )
        if rank
        else None
        for part, (size, rank) in enumerate(zip(sizes, ranks, strict=True))
    ]


def in_slots(adapters, most, inputs, sizes):
    """Whatever no adapter fills is NaN."""
    experts = len(next(filter(None, adapters[0])).a)
    lora = Lora.empty(normal(1), experts, len(adapters), most, inputs, sizes)
    for slot, adapter in enumerate(adapters):
        for part, factors in enumerate(adapter):
            if factors:
                lora.write(slot, part, factors)
    return lora


def changes(adapter, sizes, inputs):
    """[experts, outputs, inputs] in float64: what merging the adapter would add."""
    experts = len(next(filter(None, adapter)).a)
    nothing = torch.zeros(experts, 1, inputs, dtype=torch.float64, device=DEVICE)
    parts = [
        f.scale * f.b.double().mT @ f.a.double() if f else nothing.expand(-1, size, -1)
        for f, size in zip(adapter, sizes, strict=True)
    ]
    return torch.cat(parts, 1)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize("large", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("inputs", "sizes", "gated"), [(584, (264, 4, 36), False), (72, (40, 40), True)]
)
def test_linear_rows_match_float64_and_have_the_bits_that_they_have_alone(
    kernels, inputs, sizes, gated, large
):
    tokens = 3000 if large else 45
    x, weight = normal(tokens, inputs), normal(sum(sizes), inputs, std=inputs**-0.5)
    ranks = (40, 3, 8)[: len(sizes)], (0, 16, 1)[: len(sizes)]
    adapters = [random_adapter(1, inputs, sizes, each) for each in ranks]
    rows = ints(torch.randperm(tokens) % 5 - 1).clamp(max=1)

    def run(x, rows, adapters, most):
        tiles = kernels.group_by_adapter(rows, len(adapters))
        lora = in_slots(adapters, most, inputs, sizes)
        return kernels.adapted_linear(x, weight, None, lora, tiles, gated=gated)

    mixed = run(x, rows, adapters, 70)
    assert_same_bits(mixed[rows < 0], kernels.linear(x[rows < 0], weight, gated=gated))
    for slot, adapter in enumerate(adapters):
        own, merged = x[rows == slot], weight + changes(adapter, sizes, inputs)[0]
        assert_close(mixed[rows == slot], linear_ref.linear(own.double(), merged, gated=gated))
        alone = run(own[3:], ints([0] * len(own[3:])), [adapter], max(ranks[slot]))
        assert_same_bits(mixed[rows == slot][3:], alone)


@pytest.mark.parametrize(
    ("name", "large"),
    [
        *((name, False) for name in EXPERT_FORMATS),
        *(pytest.param(name, True, marks=pytest.mark.gpu) for name in ("auto", "bf12")),
    ],
)
def test_so_do_the_rows_of_experts_in_every_format(kernels, name, large):
    # The large shape is Qwen3-30B-A3B's, which has tuned tiles. `count` experts are on this rank.
    tokens, top_k, count, total = (2000, 8, 16, 128) if large else (9, 2, 2, 3)
    hidden, inner = (2048, 768) if large else (64, 32)
    shapes, expert_format = [(2 * inner, hidden), (hidden, inner)], format_named(name)
    packed = [expert_format.pack(normal(count, *shape, std=shape[1] ** -0.5)) for shape in shapes]
    (gate_up, gate_up_scales), (down, down_scales) = packed
    extras = ExpertExtras(None, None, gate_up_scales, down_scales, scale_input=name == "fp8")
    x, router = normal(tokens, hidden), normal(total, hidden, dtype=torch.float32) / hidden**0.5
    local_ids, rows = ints([-1] * (total - count) + [*range(count)]), ints(range(tokens)) % 3 - 1
    adapters = [[random_adapter(count, n, [m], [r]) for m, n in shapes] for r in (5, 16)]

    def run(x, rows=None, adapters=(), most=0):
        routes = torch.full((len(x), top_k), -1, dtype=torch.int16, device=DEVICE)
        routing = kernels.route(x, router, routes, ints([0] * len(x)), Gating(), None, local_ids)
        stacks = zip(zip(*adapters, strict=True), shapes, strict=False)
        loras = [in_slots(stack, most, inputs, [outputs]) for stack, (outputs, inputs) in stacks]
        adapted = ExpertAdapters(rows, *loras) if loras else None
        mix = kernels.moe.experts(x, routing, gate_up, down, extras, adapters=adapted)
        return kernels.combine(mix), routing

    mixed = run(x, rows, adapters, 40)[0]
    assert_same_bits(mixed[rows < 0], run(x[rows < 0])[0])
    own = x[rows == 1][:60]
    alone, routing = run(own, ints([0] * len(own)), adapters[1:], 16)
    assert_same_bits(mixed[rows == 1][:60], alone)
    merged = [
        expert_format.unpack(Packed(*stack), HALF) + changes(adapter, [outputs], inputs)
        for stack, adapter, (outputs, inputs) in zip(packed, adapters[1], shapes, strict=True)
    ]
    plain = ExpertExtras(scale_input=extras.scale_input)
    expected = experts_ref.experts(own.double(), routing, *merged, plain)
    assert_close(alone, combine_ref.combine(expected))


def test_heads_take_the_place_of_experts_and_leave_their_other_dimensions_alone(kernels):
    x, before, rows = normal(7, 3, 40), normal(7, 3, 48), ints([0, -1, 0, 0, -1, 0, 0])
    adapter = random_adapter(3, 24, [32], [5])
    lora, expected = in_slots([adapter], 8, 24, [32]), before.double()
    terms = torch.einsum("thi,hoi->tho", x[..., :24].double(), changes(adapter, [32], 24))
    expected[rows == 0, :, :32] += terms[rows == 0]
    for module in kernels, lora_ref:
        out, tiles = before.clone(), module.group_by_adapter(rows, 1).per_head(3, 1)
        module.add_lora(out.view(21, 48)[:, :32], x.view(21, 40)[:, :24], lora, tiles)
        assert_close(out, expected)
        assert_same_bits(out[..., 32:], before[..., 32:])
