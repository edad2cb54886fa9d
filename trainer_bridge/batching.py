"""Rollouts as tensors, padded or packed."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sampler_protos.types import NO_TOP_TOKEN, Rollout, Score


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Every tensor starts with [batch, length], and column i describes `input_ids[:, i]`."""

    input_ids: Tensor
    attention_mask: Tensor | None
    """None when packed: transformers then finds the boundaries in `position_ids`."""
    position_ids: Tensor
    rollout_index: Tensor
    """Which rollout a token belongs to; -1 on padding."""
    completion_mask: Tensor
    """True where the sampler drew the token: in every turn, and not on what it was given."""
    logprobs: Tensor
    """The sampler's log-probabilities; 0 outside completions."""
    versions: Tensor
    """The weight version behind each draw; -1 outside completions."""
    temperatures: Tensor
    """What the logits were divided by; 1 for greedy rollouts and outside completions."""
    support_sizes: Tensor | None
    """How many of the likeliest tokens each draw was among; 0 means all of them."""
    routes: Tensor | None
    """[batch, length, MoE layers, top_k]; -1 lets the router choose."""
    top_token_ids: Tensor | None = None
    """[batch, length, k]; -1 outside completions, and where no token could be drawn."""
    top_logprobs: Tensor | None = None
    """[batch, length, k]; -inf where the id is -1."""

    def to(self, device: torch.device | str) -> Self:
        tensors = {name: value for name, value in vars(self).items() if value is not None}
        return replace(self, **{name: value.to(device) for name, value in tensors.items()})

    def model_inputs(self) -> dict[str, Any]:
        """Arguments for a transformers model. Logits that predict no completion are skipped."""
        first = int(self.completion_mask.any(dim=0).int().argmax())
        return {
            "input_ids": self.input_ids,
            "attention_mask": self.attention_mask,
            "position_ids": self.position_ids,
            "logits_to_keep": self.input_ids.shape[1] - max(first - 1, 0),
            # With a cache, transformers lets packed sequences attend to each other.
            "use_cache": False,
        }


def collate(
    rollouts: Iterable[Rollout],
    *,
    layout: Literal["right", "left", "packed"] = "right",
    pad_token_id: int = 0,
) -> Batch:
    """Give each rollout a row, padded on the right or the left, or pack them all into one row."""
    rollouts = list(rollouts)
    _check(rollouts)
    if failed := [i for i, rollout in enumerate(rollouts) if rollout.finish_reason == "error"]:
        warnings.warn(
            f"{len(failed)} of {len(rollouts)} rollouts failed and are cut short; drop those whose "
            f'finish_reason is "error". Rollout {failed[0]}: {rollouts[failed[0]].error}',
            stacklevel=2,
        )
    lengths = [len(r.prompt_ids) + len(r.token_ids) for r in rollouts]
    if layout == "packed":
        shape = (1, sum(lengths))
        origins = [(0, int(end) - n) for end, n in zip(np.cumsum(lengths), lengths, strict=True)]
    elif layout in ("right", "left"):
        shape = (len(rollouts), max(lengths))
        origins = [(row, shape[1] - n if layout == "left" else 0) for row, n in enumerate(lengths)]
    else:
        raise ValueError(f"layout must be 'right', 'left' or 'packed', not {layout!r}")

    def lay_out(
        values: Sequence[ArrayLike | None], fill: float, dtype: type, after_prompt: bool = True
    ) -> Tensor:
        inner = next(np.shape(value)[1:] for value in values if value is not None)
        out: np.ndarray[Any, Any] = np.full(shape + inner, fill, dtype)
        for rollout, (row, start), value in zip(rollouts, origins, values, strict=True):
            if value is not None:
                start += len(rollout.prompt_ids) if after_prompt else 0
                out[row, start : start + np.shape(value)[0]] = value
        return torch.from_numpy(out)

    ids = [[*r.prompt_ids, *r.token_ids] for r in rollouts]
    index = lay_out([[i] * n for i, n in enumerate(lengths)], -1, np.int64, after_prompt=False)
    drawn = [r.generated for r in rollouts]
    temperatures = [np.where(r.generated, r.temperature or 1.0, 1.0) for r in rollouts]
    sizes = [r.support_sizes for r in rollouts]
    routes = [r.routes for r in rollouts]
    return Batch(
        input_ids=lay_out(ids, pad_token_id, np.int64, after_prompt=False),
        attention_mask=None if layout == "packed" else (index >= 0).long(),
        position_ids=lay_out([range(n) for n in lengths], 0, np.int64, after_prompt=False),
        rollout_index=index,
        completion_mask=lay_out(drawn, False, np.bool_),
        logprobs=lay_out([r.logprobs for r in rollouts], 0, np.float32),
        versions=lay_out([r.versions for r in rollouts], -1, np.int64),
        temperatures=lay_out(temperatures, 1, np.float32),
        support_sizes=None if all(s is None for s in sizes) else lay_out(sizes, 0, np.int64),
        # int32 is the narrowest signed type that torch accepts as an index.
        routes=None if routes[0] is None else lay_out(routes, -1, np.int32, after_prompt=False),
        **{name: lay_out(*column) for name, column in _top_columns(rollouts, "rollout").items()},
    )


def collate_scores(scores: Iterable[Score], batch: Batch) -> Batch:
    """The batch as the model that scored its rollouts sees it: without truncation or routes."""
    scores, drawn = list(scores), batch.completion_mask
    owners = batch.rollout_index.cpu()
    lengths = owners[owners >= 0].bincount().tolist()
    if len(scores) != len(lengths):
        raise ValueError(f"there are {len(scores)} scores for a batch of {len(lengths)} rollouts")
    # In every layout, the rollouts' tokens come in order when the rows are read one after another.
    tokens, masks = (t.cpu()[owners >= 0].split(lengths) for t in (batch.input_ids, drawn))
    picks = []
    for i, (score, ids, mask) in enumerate(zip(scores, tokens, masks, strict=True)):
        start = len(ids) - len(score.logprobs)
        fits = score.token_ids is None or np.array_equal(score.token_ids, ids[start:].numpy())
        if start < 1 or mask[:start].any() or not fits:
            raise ValueError(f"score {i} is not of the batch's rollout {i}")
        picks.append(mask[start:].numpy())

    def lay_out(values: Sequence[Any], fill: float, dtype: type) -> Tensor:
        picked = [value[pick] for value, pick in zip(values, picks, strict=True)]
        flat = torch.from_numpy(np.concatenate(picked, dtype=dtype)).to(drawn.device)
        return flat.new_full(drawn.shape + flat.shape[1:], fill).index_put_((drawn,), flat)

    top = {name: lay_out(*column) for name, column in _top_columns(scores, "score").items()}
    return replace(
        batch,
        logprobs=lay_out([s.logprobs for s in scores], 0, np.float32),
        versions=lay_out([s.versions for s in scores], -1, np.int64),
        temperatures=lay_out(
            [np.full(len(s.logprobs), s.temperature) for s in scores], 1, np.float32
        ),
        support_sizes=None,
        routes=None,
        top_token_ids=top.get("top_token_ids"),
        top_logprobs=top.get("top_logprobs"),
    )


def _top_columns(
    records: Sequence[Rollout | Score], kind: str
) -> dict[str, tuple[list[Any], float, type]]:
    """The values, padding and type of the likeliest tokens' fields, if the records have them."""
    columns: dict[str, tuple[list[Any], float, type]] = {}
    for (name, nothing), dtype in zip(NO_TOP_TOKEN.items(), (np.int64, np.float32), strict=True):
        values = [getattr(record, name) for record in records]
        widths = [0 if value is None else np.shape(value)[1] for value in values]
        if (i := next((i for i, k in enumerate(widths) if k != widths[0]), None)) is not None:
            raise ValueError(f"{kind} 0 has {widths[0]} {name} a token, but {kind} {i} {widths[i]}")
        if widths[0]:
            columns[name] = values, nothing, dtype
    return columns


def _check(rollouts: list[Rollout]) -> None:
    if not rollouts:
        raise ValueError("collate needs at least one rollout")
    for i, rollout in enumerate(rollouts):
        if isinstance(rollout, list):
            raise TypeError("collate takes rollouts, not groups: [r for g in groups for r in g]")
        if not len(rollout.prompt_ids):
            raise ValueError(f"rollout {i} has no prompt")
        count = len(rollout.token_ids)
        for name in ("logprobs", "versions", "support_sizes", *NO_TOP_TOKEN):
            values = getattr(rollout, name)
            if values is not None and len(values) != count:
                raise ValueError(f"rollout {i} has {count} tokens but {len(values)} {name}")
        first, routes = rollouts[0].routes, rollout.routes
        if (first is None) != (routes is None):
            raise ValueError(f"only one of rollouts 0 and {i} has routes")
        if first is not None and routes is not None:
            expected = (len(rollout.prompt_ids) + count - 1, *first.shape[1:])
            if routes.shape != expected:
                raise ValueError(f"rollout {i} has routes of shape {routes.shape}, not {expected}")
