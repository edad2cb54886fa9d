"""Tokens with their logprobs and likeliest alternatives, and OpenAI's and vLLM's forms of them."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from sampler.gateway.core import Piece
from sampler.gateway.responses import Json
from trainer_bridge import Rollout, Score

TokenText = Callable[[int], str]


class Scored(NamedTuple):
    token: int
    logprob: float | None
    """None for a prompt's first token."""
    top: list[tuple[int, float]]
    """Likeliest first. Tokens that could not have been drawn are left out."""


def of_new_tokens(piece: Piece) -> list[Scored]:
    return _scored(piece.token_ids, piece.logprobs, piece.rollout)


def of_prompt(piece: Piece) -> list[Scored]:
    score = piece.prompt_score
    assert score
    first, *rest = piece.prompt_ids
    return [Scored(first, None, []), *_scored(rest, score.logprobs.tolist(), score)]


def as_columns(tokens: list[Scored], text: TokenText, offset: int) -> Json:
    """A completion's form. `offset` is where the first token begins in the choice's text."""
    texts = [text(each.token) for each in tokens]
    return {
        "tokens": texts,
        "token_logprobs": [each.logprob for each in tokens],
        "top_logprobs": [
            None if each.logprob is None else _by_text(_with_own(each), text) for each in tokens
        ],
        "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
    }


def as_content(tokens: list[Scored], text: TokenText) -> Json:
    """A chat's form, which vLLM's token API has too."""

    def entry(token: int, logprob: float | None) -> Json:
        name = text(token)
        return {"token": name, "token_id": token, "logprob": logprob, "bytes": list(name.encode())}

    return {
        "content": [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]}
            for token, logprob, top in tokens
        ]
    }


def as_ranks(tokens: list[Scored], text: TokenText) -> list[Json | None]:
    """vLLM's `prompt_logprobs`. A token outside the top k is given the rank k + 1."""

    def ranks(each: Scored) -> Json:
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": text(token)}
            for rank, (token, logprob) in enumerate(_with_own(each).items(), 1)
        }

    return [None if each.logprob is None else ranks(each) for each in tokens]


def _scored(
    token_ids: list[int], logprobs: list[float], result: Rollout | Score | None
) -> list[Scored]:
    tops: list[list[tuple[int, float]]] = [[]] * len(token_ids)
    if result and result.top_token_ids is not None and result.top_logprobs is not None:
        rows = map(zip, result.top_token_ids.tolist(), result.top_logprobs.tolist())
        tops = [[(token, logprob) for token, logprob in row if token >= 0] for row in rows]
    return [Scored(*each) for each in zip(token_ids, logprobs, tops, strict=True)]


def _with_own(each: Scored) -> dict[int, float | None]:
    return {**dict(each.top), each.token: each.logprob}


def _by_text(logprobs: dict[int, float | None], text: TokenText) -> Json:
    """Of tokens that read the same, such as parts of characters, the likeliest stands."""
    merged: Json = {}
    for token, logprob in logprobs.items():
        merged.setdefault(text(token), logprob)
    return merged
