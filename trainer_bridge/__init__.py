"""The trainer's side of moe-sampler: clients, weight sync, batching and expert replay."""

from importlib import import_module
from typing import TYPE_CHECKING

from sampler_protos.errors import SamplerError
from sampler_protos.types import ReplicaStatus, Rollout, Score, Status, TokenDelta
from trainer_bridge.async_client import AsyncSamplerClient
from trainer_bridge.client import SamplerClient

if TYPE_CHECKING:
    from trainer_bridge.batching import Batch, collate, collate_scores
    from trainer_bridge.exact import ExactOutput, exact_logprobs, make_exact
    from trainer_bridge.logprobs import gather_logprobs, token_logprobs
    from trainer_bridge.mismatch import Mismatch, MismatchWatchdog, measure_mismatch
    from trainer_bridge.records import load_rollout_dataset, load_rollouts, save_rollouts
    from trainer_bridge.replay import replay_routes
    from trainer_bridge.sync import SyncReport, sync_every

__all__ = [
    "AsyncSamplerClient",
    "Batch",
    "ExactOutput",
    "Mismatch",
    "MismatchWatchdog",
    "ReplicaStatus",
    "Rollout",
    "SamplerClient",
    "SamplerError",
    "Score",
    "Status",
    "SyncReport",
    "TokenDelta",
    "collate",
    "collate_scores",
    "exact_logprobs",
    "gather_logprobs",
    "load_rollout_dataset",
    "load_rollouts",
    "make_exact",
    "measure_mismatch",
    "replay_routes",
    "save_rollouts",
    "sync_every",
    "token_logprobs",
]

# Imported on first use: they need torch or pyarrow, and a process that only generates does not.
_MODULE_OF = {
    "Batch": "batching",
    "ExactOutput": "exact",
    "Mismatch": "mismatch",
    "MismatchWatchdog": "mismatch",
    "SyncReport": "sync",
    "collate": "batching",
    "collate_scores": "batching",
    "exact_logprobs": "exact",
    "gather_logprobs": "logprobs",
    "load_rollout_dataset": "records",
    "load_rollouts": "records",
    "make_exact": "exact",
    "measure_mismatch": "mismatch",
    "replay_routes": "replay",
    "save_rollouts": "records",
    "sync_every": "sync",
    "token_logprobs": "logprobs",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
