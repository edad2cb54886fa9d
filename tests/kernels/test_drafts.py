import numpy as np
import pytest
import torch

from sampler_kernels import drafts_ref, suffix_match_ref
from sampler_kernels.operands import DraftBatch, Guesses, History, StepRows
from tests.kernels.operands import DEVICE, ints

drafts = pytest.importorskip("sampler_kernels.drafts")
suffix_match = pytest.importorskip("sampler_kernels.suffix_match")


def batch_of(contexts, count=None):
    header = ints([len(contexts) if count is None else count])
    return DraftBatch(*[header] * len(DraftBatch._fields))._replace(contexts=ints(contexts))


def chunk(tokens):
    return ([-1] * 32 + tokens + [-1] * 64)[:64]


@pytest.mark.parametrize("module", [suffix_match, suffix_match_ref])
def test_long_matches_outvote_short_ones_which_go_on_where_those_end(module):
    texts = [[1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6], [1, 2, 3, 9], [3, 9], [3, 9], [3, 4, 5, 6, 7]]
    history = History(ints([*map(chunk, texts)]), ints([[0, 6], [0, 6], [3, 5]]), ints(range(6)))
    contexts = [[8] * 29 + end for end in ([1, 2, 3], [1, 2, 0], [1, 2, 3])]
    guesses = module.suffix_match(batch_of(contexts), history, 8)
    assert guesses.tokens.tolist() == [[4, 5, 6, 7] + [-1] * 4, [-1] * 8, [9] + [-1] * 7]
    assert torch.equal(guesses.classes < 0, guesses.tokens < 0)


@pytest.mark.parametrize("module", [suffix_match, suffix_match_ref])
@pytest.mark.parametrize(
    ("texts", "guess"),
    [
        pytest.param([[1, 2, 0, 4, 5], [4, 6], [4, 6]], 5, id="a match skips a token"),
        pytest.param([[1, 2, 3, 0, 5], [4, 6]], 6, id="but not the newest"),
        pytest.param([[2, 3, 4, 6]] + [[3, 4, 5]] * 5, 5, id="many outvote a longer one"),
        pytest.param([[4, 6]] + [[]] * 7 + [[4, 5]], 5, id="new text outvotes old"),
    ],
)
def test_which_match_wins(module, texts, guess):
    history = History(ints([*map(chunk, texts)]), ints([[0, len(texts)]]), ints(range(len(texts))))
    guesses = module.suffix_match(batch_of([[8] * 28 + [1, 2, 3, 4]]), history, 2)
    assert guesses.tokens.tolist() == [[guess, -1]]


@pytest.mark.parametrize("size", ["small", pytest.param("large", marks=pytest.mark.gpu)])
def test_guesses_from_random_text_are_the_references(size):
    rng, (count, chunks) = np.random.default_rng(0), (3, 40) if size == "small" else (150, 400)
    text = np.where(rng.random((chunks, 256)) < 0.1, rng.integers(4, size=(chunks, 256)), 0)
    text += rng.integers(6, size=256)
    text[np.arange(256) >= rng.integers(150, 300, size=(chunks, 1))] = -1
    ends = rng.integers(32, 150, size=count + 1)
    batch = batch_of(
        [text[index, end - 32 : end].tolist() for index, end in enumerate(ends)], count
    )
    spans = np.sort(rng.integers(chunks, size=(count + 1, 2)))
    spans[0] = 0, chunks
    for index in range(1, count):  # Shorter matches.
        batch.contexts[index, : -1 - index % 30] = 99
    history = History(ints(text), ints(spans), ints(rng.permutation(chunks)))
    actual, expected = (m.suffix_match(batch, history, 8) for m in (suffix_match, suffix_match_ref))
    for one, other in zip(actual, expected, strict=True):
        assert one[:count].tolist() == other[:count].tolist()
    assert expected.classes.max() < 64 and len(expected.classes.unique()) > 3


@pytest.mark.parametrize("device", ["any", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("width", [1, 3, 4])
def test_rows_and_hits_are_the_references(width, device):
    def run(module):
        rng, count = np.random.default_rng(width), 12

        def draw(high, *shape, low=0, dtype=torch.int32):
            return ints(rng.integers(low, high, size=shape), dtype)

        batch = DraftBatch(
            ints([count, width, 5, 2, 3]), torch.tensor([0.9, 0.7, 0.4, 0.35], device=DEVICE),
            draw(9, 14, low=-1), draw(2, 14, 32), draw(99, 14), draw(9, 14, low=1),
            draw(999, 14, 2, 8), draw(2**62, 14, 8, dtype=torch.int64),
            draw(1, 14), draw(1, 14), draw(1, 14), draw(1, 14, 32), draw(4, 64),
        )  # fmt: skip
        rows = StepRows(draw(9, 64), draw(9, 64), draw(9, 2, 68)[:, :64], draw(9, 64).long())
        guesses = Guesses(draw(2, 14, 4), draw(3, 14, 4))
        for index, end in enumerate(rng.integers(8, size=14)):
            guesses.tokens[index, end:] = guesses.classes[index, end:] = -1
        module.catch_up(batch, draw(2, 64, 3)[:, 0])
        module.place(batch, guesses, rows)
        module.verify(batch, guesses, draw(2, 64, 3)[:, 0])
        return [tensor.tolist() for tensor in (*batch, *rows)]

    assert run(drafts) == run(drafts_ref)
