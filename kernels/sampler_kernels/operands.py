"""The structured arguments that kernels and their references share.

Shapes, here and in every kernel: T token rows, H hidden size, E experts, K experts per token,
I an expert's inner size, D head size, V vocabulary, R rows that draw a token.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

PAGE = 64
"""Tokens in a KV page. A cache is [pages, KV heads, PAGE, D]; slot = page * PAGE + offset."""
DRAW_CHUNK = 1024
"""A draw first picks one chunk of this many tokens, then a token in it."""
MAX_TOP_LOGPROBS = 128
VOTERS = 32
"""Matches in a group's history that can vote on a guess."""
TOKEN_SCORE = 8
"""What an equal token adds to a match's score. Each unequal one halves it for the tokens before."""
RECENT_CHUNKS = 8
"""A match in so many of a group's newest chunks scores half a token more."""

Ints = NDArray[np.int32]


class Spans(NamedTuple):
    """The sequences of a step, on the host. Their rows follow each other in this order."""

    starts: Ints
    """Position of each span's first row."""
    counts: Ints
    page_offsets: Ints
    """Where each span's pages begin in `pages`."""
    pages: Ints
    prompt_lengths: Ints
    """Adjacent spans often share their pages up to this position; 0 if some pages are freed."""
    drafting: int = 0
    """So many of the last spans have drafts. Their `starts` are upper bounds, and only
    `AttentionBatch.positions` says where their rows are."""


class AttentionBatch(NamedTuple):
    spans: Spans
    positions: Tensor
    """[T] int32."""
    work: Tensor
    """The result of the back end's `plan` for these spans, on the device."""


class AttentionExtras(NamedTuple):
    """What some layers add to causal attention."""

    window: int = 0
    """A row sees only this many keys, its own included; 0 is off."""
    chunk: int = 0
    """A row sees only keys with its own `position // chunk`; 0 is off, as it is with a window."""
    sinks: Tensor | None = None
    """[heads]: attention sinks. Each is one more logit in the softmax, with a zero value vector."""


class HeadNorms(NamedTuple):
    """RMS norms of queries and keys: over all heads if the gains are that long, else per head."""

    query: Tensor | None
    key: Tensor | None
    eps: float
    centered: bool = False
    """Gains are 1 + weight, and the result is rounded only once."""


@dataclass(frozen=True)
class Routing:
    experts: Tensor
    """[T, K] int32 indices into this device's experts; -1 for padding and experts elsewhere."""
    gates: Tensor
    """[T, K] float32; 0 where `experts` is -1."""
    counts: Tensor | None = None
    """[E] int32, strided: how many (token, choice) pairs each expert has."""
    pairs: Tensor | None = None
    """[E, T] int32: each expert's pairs, as token * K + choice, in no particular order."""


class ClampedSwiglu(NamedTuple):
    """gate * sigmoid(alpha * gate) * (up + 1), with gate <= limit and |up| <= limit."""

    alpha: float
    limit: float


class ExpertExtras(NamedTuple):
    """What some experts add to two GEMMs with SwiGLU between them."""

    gate_up_bias: Tensor | None = None
    """[E, 2 I]."""
    down_bias: Tensor | None = None
    """[E, H]."""
    gate_up_scales: Tensor | None = None
    """For quantized weights, their `Packed.scales`. [E, 2 I] float32: one for each row."""
    down_scales: Tensor | None = None
    activation: ClampedSwiglu | None = None
    scale_input: bool = False
    """Gates multiply the experts' inputs, not their outputs. The gates of the `Mix` are then 1."""


class Mix(NamedTuple):
    """Expert outputs that are yet to be weighted and summed. Ignore a term whose gate is 0."""

    terms: Tensor
    """[T, K, H]."""
    gates: Tensor
    """[T, K] float32."""


class Draws(NamedTuple):
    """How each of R rows draws its token."""

    keys: Tensor
    """int64 RNG keys, the only source of randomness."""
    temperatures: Tensor
    """float32; 0 is greedy."""
    top_ps: Tensor
    """float32; 1 is off."""
    top_ks: Tensor
    """int32; 0 is off."""
    targets: Tensor
    """int32: a token to score instead of drawing one, or -1."""


class Drawn(NamedTuple):
    tokens: Tensor
    """[R] int32, always inside the vocabulary."""
    logprobs: Tensor
    """[R] float32; NaN where the logits were not a distribution."""
    support_sizes: Tensor
    """[R] int32: the tokens that truncation kept."""


class TopTokens(NamedTuple):
    """Likeliest first. Places that no possible token fills hold -1 and -inf."""

    tokens: Tensor
    """[R, k] int32."""
    logprobs: Tensor
    """[R, k] float32."""


class StepRows(NamedTuple):
    """The inputs of a step that drafts change."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """[groups of layers, T]."""
    keys: Tensor
    """[R]."""


class DraftBatch(NamedTuple):
    """The S sequences that decode with drafts. Theirs are the step's last rows and draws."""

    header: Tensor
    """How many of the S are real; rows for each; the first row; the first draw; and the first
    draw of the last step that had drafts after it."""
    chances: Tensor
    """float32: the chance of a hit for each class of guess, and then the least that gets a row."""
    previous: Tensor
    """[S]: its first draw in the last step, or -1 if `tails` has all its tokens."""
    tails: Tensor
    """[S, C]: the newest tokens that the host has seen; -1 before the first."""
    starts: Tensor
    """[S]: its first row's position, if the last step accepted no draft."""
    rooms: Tensor
    """[S]: how many positions from there on it may compute."""
    slots: Tensor
    """[S, groups of layers, A]: those positions' slots."""
    keys: Tensor
    """[S, A] int64: and their draws' keys."""
    # The kernels write the rest.
    shifts: Tensor
    """[S]: drafts that the last step accepted."""
    live: Tensor
    """[S]: rows that are not padding."""
    hits: Tensor
    """[S]: leading guesses that proved right. The draw of the last live row checks one more."""
    contexts: Tensor
    """[S, C]: its newest tokens."""
    accepted: Tensor
    """[R]: drafts accepted after this draw. The next step reads it."""


class History(NamedTuple):
    """The text of the sequences' groups."""

    chunks: Tensor
    """[N, L] tokens, or -1. A chunk's first C tokens repeat those before its own."""
    spans: Tensor
    """[S, 2]: where the sequence's group begins and ends in `tables`."""
    tables: Tensor
    """Indices of chunks."""


class Guesses(NamedTuple):
    """Each sequence's next tokens, [S, a power of two]. Both are -1 from where guesses end."""

    tokens: Tensor
    classes: Tensor
    """Guesses of one class are about equally likely to be right; the engine learns how likely."""
