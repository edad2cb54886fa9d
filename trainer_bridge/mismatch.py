"""How far the trainer's view of a batch is from the sampler's."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from trainer_bridge.batching import Batch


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
