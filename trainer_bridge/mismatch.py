"""How far the trainer's view of a batch is from the sampler's."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from sampler_kernels.formats import format_reported_as
from sampler_protos.types import Status
from trainer_bridge.batching import Batch

# Mean gaps that rounding does not explain. On the real Granite, the measured mean gap is 0.02 in
# bfloat16, and the largest gap is up to 50 times the mean.
_FLOAT32_LIMIT, _16_BIT_LIMIT = 0.01, 0.1
# A batch is allowed the gaps of this many more tokens, so that one outlier is no alarm.
_SPARE_TOKENS = 20


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    tokens: int
    kl: float
    """KL(sampler || trainer) in nats a token: the mean of r - 1 - log r, r = trainer / sampler."""
    mean_gap: float
    """Mean absolute difference between the two log-probabilities."""
    max_gap: float
    routes: int
    """How many (position, layer) pairs were compared."""
    routes_differing: float
    """The share of them where the trainer's router preferred another set of experts."""

    @classmethod
    def combine(cls, parts: Iterable[Self]) -> Self:
        """The report that one batch holding all the parts' rollouts would get."""
        parts = list(parts)
        tokens, routes = sum(p.tokens for p in parts), sum(p.routes for p in parts)
        return cls(
            tokens=tokens,
            kl=sum(p.kl * p.tokens for p in parts) / max(tokens, 1),
            mean_gap=sum(p.mean_gap * p.tokens for p in parts) / max(tokens, 1),
            max_gap=max((p.max_gap for p in parts), default=0.0),
            routes=routes,
            routes_differing=sum(p.routes_differing * p.routes for p in parts) / max(routes, 1),
        )


def measure_mismatch(
    logprobs: Tensor, batch: Batch, *, router_choices: Tensor | None = None
) -> Mismatch:
    """Compare `token_logprobs`' result, and what `replay_routes` yielded, with the records."""
    if logprobs.shape != batch.logprobs.shape:
        shapes = f"{tuple(logprobs.shape)}, not {tuple(batch.logprobs.shape)}"
        raise ValueError(f"logprobs have shape {shapes}")
    gaps = (logprobs.detach().double() - batch.logprobs)[batch.completion_mask]
    routes = differing = 0
    if router_choices is not None:
        if batch.routes is None:
            raise ValueError("the batch has no routes to compare: generate with routes=True")
        recorded, own = batch.routes, router_choices.to(batch.routes.device)
        compared = (recorded[..., 0] >= 0) & (own[..., 0] >= 0)
        differs = (recorded.sort().values != own.sort().values).any(dim=-1)
        routes, differing = int(compared.sum()), int((differs & compared).sum())
    tokens = len(gaps)
    return Mismatch(
        tokens=tokens,
        kl=float((gaps.expm1() - gaps).sum()) / max(tokens, 1),
        mean_gap=float(gaps.abs().sum()) / max(tokens, 1),
        max_gap=float(gaps.abs().max()) if tokens else 0.0,
        routes=routes,
        routes_differing=differing / max(routes, 1),
    )


class MismatchWatchdog:
    """Warns once if fresh rollouts are much further from the trainer than rounding explains."""

    def __init__(self, model: nn.Module, sampler: Status, *, autocast: bool = False) -> None:
        """`autocast` says that the model computes in 16 bits, whatever its weights' dtype."""
        narrow_weights = any(weight.itemsize < 4 for weight in model.parameters())
        narrow = autocast or narrow_weights or sampler.dtype != "float32"
        self._limit = max(
            _16_BIT_LIMIT if narrow else _FLOAT32_LIMIT,
            format_reported_as(sampler.expert_dtype).mismatch_limit,
        )
        self._warned = False

    def check(self, logprobs: Tensor, batch: Batch, version: int) -> None:
        """Takes `token_logprobs`' result, and the version of the weights that computed it."""
        if self._warned:
            return
        # After a sync in mid-rollout, replay forces the old weights' routes on the earlier
        # positions. That changes the later tokens' logprobs too.
        stale = batch.rollout_index[batch.completion_mask & (batch.versions != version)]
        fresh = batch.completion_mask & ~torch.isin(batch.rollout_index, stale.unique())
        # A low temperature magnifies the logits' rounding.
        gaps = ((logprobs.detach() - batch.logprobs).abs() * batch.temperatures.clamp(max=1))[fresh]
        if self._is_rounding(gaps):
            return
        # Rollouts that start alike, as a greedy group's do, repeat each other's outliers.
        prefixes, owners = _prefix_hashes(batch)[fresh].unique(return_inverse=True)
        distinct = gaps.new_zeros(len(prefixes))
        if self._is_rounding(distinct.scatter_reduce(0, owners, gaps, "amax")):
            return
        self._warned = True
        warnings.warn(
            f"sampler and trainer mismatch: on fresh rollouts their logprobs differ by "
            f"{gaps.mean():.2g} on average, and rounding explains less than {self._limit}. Likely "
            "causes: weights that changed since the last sync, or another client's sync; another "
            "config, such as RoPE scaling, with check_config=False or a bare state dict; dropout "
            "or noise in the trainer; a patched forward pass; or a wrong attention mask",
            stacklevel=2,
        )

    def _is_rounding(self, gaps: Tensor) -> bool:
        return bool(gaps.sum() <= self._limit * (len(gaps) + _SPARE_TOKENS))


def _prefix_hashes(batch: Batch) -> Tensor:
    """[batch, length]: a hash of each token together with all that precede it in its rollout."""
    positions, tokens = batch.position_ids.flatten().tolist(), batch.input_ids.flatten().tolist()
    hashes = [0]
    for position, token in zip(positions, tokens, strict=True):
        hashes.append(hash((hashes[-1] if position else 0, token)))
    return torch.tensor(hashes[1:], device=batch.input_ids.device).view_as(batch.input_ids)
