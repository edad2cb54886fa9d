"""Finds the row of a data set whose prompt the sampler would refuse."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

Tokenize = Callable[[list[Any]], list[list[int]]]

# Room for a chat template. A token has at least a byte, so shorter prompts need no tokenizing.
_TEMPLATE_TOKENS = 1024
_ROWS_AT_ONCE = 1000
_MOST_STREAMED_ROWS = 100_000


def fault(prompt_ids: list[int], max_model_len: int) -> str | None:
    if not prompt_ids:
        return "is empty"
    if len(prompt_ids) >= max_model_len:
        return (
            f"has {len(prompt_ids)} tokens, which leave no room to generate within the sampler's "
            f"--max-model-len {max_model_len}"
        )
    return None


def check_rows(
    dataset: Any, name: str, tokenize: Tokenize, max_model_len: int, *, quick: bool
) -> None:
    """Raises for the first unfit row. `quick` skips streams, and clearly short prompts."""
    sized = hasattr(dataset, "__len__")
    if quick and not sized:
        return
    rows: Iterable[Any] = dataset if sized else islice(dataset, _MOST_STREAMED_ROWS)
    prompts = (
        (index, row["prompt"])
        for index, row in enumerate(rows)
        if not quick or not _clearly_fits(row["prompt"], max_model_len)
    )
    while chunk := dict(islice(prompts, _ROWS_AT_ONCE)):
        for (index, prompt), ids in zip(chunk.items(), tokenize([*chunk.values()]), strict=True):
            if cause := fault(ids, max_model_len):
                raise ValueError(f"the prompt in row {index} of {name} {cause}: {prompt!r:.100}")


def _clearly_fits(prompt: Any, max_model_len: int) -> bool:
    return 0 < len(str(prompt).strip().encode()) < max_model_len - _TEMPLATE_TOKENS
