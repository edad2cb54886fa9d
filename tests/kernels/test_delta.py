"""Gated DeltaNet, however a sequence is cut into steps, against its recurrence in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from sampler_kernels import delta_ref
from sampler_kernels.delta_plan import CHUNK, DeltaWeights, StateBatch, StateForm, plan_states
from sampler_kernels.variants import DeltaShape
from tests.kernels.operands import DEVICE, DTYPES, HALF, assert_close, ints, normal

delta = pytest.importorskip("sampler_kernels.delta")

SMALL, REAL = DeltaShape(1, 2, 16, 32, 4), DeltaShape(16, 32, 128, 128, 4)
DRAFTS, NONE = 3, (-1, 0)
BOTH = pytest.mark.parametrize("module", [delta, delta_ref], ids=["triton", "torch"])
LONG = pytest.mark.parametrize(
    "module", [pytest.param(delta, marks=pytest.mark.slow), delta_ref], ids=["triton", "torch"]
)


def recurrence(shape, weights, projected):
    """Token by token, from the paper's definition."""
    conv, a_log, dt_bias, gain = (weight.double() for weight in weights)
    heads, group = shape.value_heads, shape.value_heads // shape.key_heads
    x, b, a, z = projected.double().split([shape.channels, heads, heads, shape.values], 1)
    x = functional.conv1d(functional.pad(x.T, (shape.taps - 1, 0)), conv, groups=len(conv)).T
    qk, v = functional.silu(x).tensor_split([-shape.values], 1)
    qk = qk.unflatten(1, (-1, shape.key_dim))
    q, k = (qk / (qk.square().sum(2, True) + 1e-6).sqrt()).repeat_interleave(group, 1).chunk(2, 1)
    decays = (-a_log.exp() * functional.softplus(a + dt_bias)).exp()
    state, out = x.new_zeros((heads, shape.value_dim, shape.key_dim)), []
    for t in range(len(x)):
        state = state * decays[t, :, None, None]
        error = v[t].view(heads, -1, 1) - state @ k[t, :, :, None]
        state = state + b[t].sigmoid()[:, None, None] * error * k[t, :, None]
        out.append((state @ q[t, :, :, None])[..., 0] * shape.key_dim**-0.5)
    normed = functional.rms_norm(torch.stack(out), [shape.value_dim], gain, 1e-6)
    return normed.flatten(1) * functional.silu(z)


class Layer:
    """The second of two layers, with three states on shuffled pages of a pool of NaN."""

    def __init__(self, module, dtype, shape=SMALL, cell=512):
        self.module, self.form = module, StateForm(shape, dtype.itemsize, DRAFTS)
        heads = shape.value_heads
        self.weights = DeltaWeights(
            normal(shape.channels, 1, shape.taps, dtype=dtype, std=0.5),
            torch.linspace(-5, 1, heads).to(DEVICE, dtype),
            normal(heads, dtype=dtype),
            1 + normal(shape.value_dim, dtype=dtype, std=0.2),
        )
        self.size = -(-2 * self.form.layer_size // (3 * cell))
        self.pool = torch.full((3, 3 * self.size, cell), torch.nan, dtype=dtype, device=DEVICE)
        self.pages = np.random.default_rng(0).permutation(3 * self.size)

    def step(self, *spans):
        """A span is (rows, first position, live rows, three pairs of state and boundary)."""
        rows = torch.cat([span[0] for span in spans])
        positions, slots = [], []
        for own, first, live, *_ in spans:
            positions += [first + min(i, max(live - 1, 0)) for i in range(len(own))]
            slots += [0 if i < live else -1 for i in range(len(own))]
        states = np.array([span[3:] for span in spans]) * [self.size, 1]
        starts, counts = np.array([(span[1], len(span[0])) for span in spans]).T
        work = plan_states(starts, counts, states, self.pages)
        batch = StateBatch(
            self.form, self.pool, ints(positions), ints(slots), ints(work), len(spans)
        )
        out = self.module.delta_rule(rows, self.weights, 1e-6, batch, 1)
        return out.split([len(span[0]) for span in spans])

    def whole(self, rows):
        return self.step((rows, 0, len(rows), NONE, NONE, NONE))[0]


def edge(position):
    return position // CHUNK * CHUNK


def assert_same(module, actual, expected):
    if module is delta:
        assert torch.equal(actual, expected)
    else:
        assert_close(actual, expected.double())


@BOTH
@pytest.mark.parametrize("dtype", DTYPES)
def test_many_chunks_match_float64_also_when_a_token_repeats(module, dtype):
    layer, rows = Layer(module, dtype), normal(70, SMALL.projected, dtype=dtype)
    rows[30:55] = rows[30]
    rows[30:55, SMALL.channels : SMALL.channels + 2] = 4  # Each overwrites what the last wrote.
    # The norm magnifies a row whose terms cancel, so in 16 bits rows are judged ten at a time.
    blocks = 70 if dtype == torch.float32 else 7
    expected = recurrence(SMALL, layer.weights, rows)
    assert_close(layer.whole(rows).view(blocks, -1), expected.view(blocks, -1))


@BOTH
def test_a_shorter_convolution_matches_float64(module):
    shape = SMALL._replace(taps=3)
    layer, rows = Layer(module, torch.float32, shape), normal(20, shape.projected).float()
    assert_close(layer.whole(rows), recurrence(shape, layer.weights, rows))


def in_steps(layer, rows, prompt):
    """Two prefills, and then decodes whose drafts are planned before the last are checked."""
    rng, half = np.random.default_rng(0), prompt // 2
    out = [*layer.step((rows[:half], 0, half, NONE, (0, edge(half)), NONE))]
    states = (0, edge(half)), (0, edge(prompt)), NONE
    out += layer.step((rows[half:prompt], half, prompt - half, *states))
    position, earliest, boundary, state = prompt, prompt, edge(prompt), 0
    while position < len(rows):
        live = min(rng.integers(1, DRAFTS + 2), len(rows) - position)
        right, other = rng.integers(1, live + 1), rng.integers(2)
        drafted = torch.full_like(rows[: DRAFTS + 1], torch.nan if rng.integers(2) else 3)
        drafted[:right] = rows[position : position + right]
        states = (state, boundary), (other, edge(earliest)), NONE
        out.append(layer.step((drafted, position, live, *states))[0][:right])
        state, boundary, earliest, position = other, edge(earliest), position + 1, position + right
    return torch.cat(out)


@LONG
@pytest.mark.parametrize("cell", [192, 512, 4096])  # A head's matrix takes 1,024 elements.
def test_prefill_decode_and_rejected_drafts_of_nan_give_one_result(module, cell):
    layer, rows = Layer(module, HALF, cell=cell), normal(50, SMALL.projected)
    assert_same(module, in_steps(layer, rows, 29), layer.whole(rows))


@LONG
def test_a_snapshot_serves_two_sequences_in_one_step(module):
    layer, rows = Layer(module, HALF), normal(60, SMALL.projected)
    layer.step((rows[:31], 0, 31, NONE, (0, 16), NONE))
    layer.step((rows[31:], 31, 29, (0, 16), (0, 48), (1, 32)))  # It needs rows of the ring.
    one, other = layer.step(
        (rows[32:34], 32, 2, (1, 32), (0, 32), NONE), (rows[32:50], 32, 18, (1, 32), (2, 48), NONE)
    )
    [later] = layer.step((rows[34:36], 34, 2, (0, 32), (0, 32), NONE))
    expected = layer.whole(rows)
    assert_same(module, torch.cat([one, later]), expected[32:36])
    assert_same(module, other, expected[32:50])


@BOTH
def test_a_step_of_only_padding_still_moves_the_boundary(module):
    layer, rows = Layer(module, HALF), normal(20, SMALL.projected)
    layer.step((rows[:18], 0, 18, NONE, (0, 0), NONE))
    layer.step((rows[:2], 17, 0, (0, 0), (0, 16), NONE))
    [out] = layer.step((rows[18:], 18, 2, (0, 16), (0, 16), NONE))
    assert_same(module, out, layer.whole(rows)[18:])


@LONG
@pytest.mark.parametrize("column", [0, 16, 32, SMALL.channels, SMALL.channels + 2])
def test_a_nan_reaches_every_later_row_and_no_earlier_one(module, column):
    layer, rows = Layer(module, HALF), normal(18, SMALL.projected)
    rows[5, column] = torch.nan
    assert layer.whole(rows).isnan().any(1).tolist() == [False] * 5 + [True] * 13


@pytest.mark.gpu
def test_the_real_shape_is_close_to_float64_and_has_the_same_bits_in_steps():
    layer, rows = Layer(delta, HALF, REAL, cell=32768), normal(3000, REAL.projected)
    whole = layer.whole(rows)
    assert_close(whole.view(300, -1), recurrence(REAL, layer.weights, rows).view(300, -1))
    assert torch.equal(in_steps(layer, rows, 501), whole)
