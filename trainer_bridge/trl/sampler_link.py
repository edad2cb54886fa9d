"""Keeps a sampler on the trainer's present weights, for all ranks together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
import torch
from accelerate.utils import gather_object

from sampler_protos.errors import SamplerError
from sampler_protos.types import Rollout
from trainer_bridge.client import SamplerClient
from trainer_bridge.sync import SyncOptions, SyncReport


class SamplerLink:
    """Every rank makes the same calls. The main process's client speaks for all of them."""

    def __init__(
        self, client: SamplerClient, accelerator: Any, options: SyncOptions, sleep: bool
    ) -> None:
        self.client, self._accelerator = client, accelerator
        self._options, self._sleep = options, sleep
        self._loops = 0
        self._synced_step: int | None = None
        self._report: SyncReport | None = None
        self._names_owners = False
        """A 0.1.0 server does not say who synced, and then only its version can tell."""

    def version_at(self, step: int) -> int:
        version = self._options.get("version")
        return step if version is None else version

    @contextmanager
    def loop(self) -> Iterator[None]:
        """A training or evaluation loop. Only within one is a model unchanged between steps."""
        self._loops, self._synced_step = self._loops + 1, None
        try:
            yield
        finally:
            self._loops, self._synced_step = self._loops - 1, None

    def serve(self, model: Any, step: int) -> None:
        """Wakes the sampler, and syncs unless it is known to have these weights."""
        accelerator = self._accelerator
        if self._sleep:
            torch.cuda.empty_cache()
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                self.client.wake()
        if self._synced_step == step and self._is_ours():
            return
        # Under FSDP2 every rank holds a part of the weights.
        if accelerator.is_main_process or accelerator.is_fsdp2:
            options = self._options | {"version": self.version_at(step)}
            self.client.sync_weights(model, **options)
        if accelerator.is_main_process:
            self._report = self.client.last_sync
            self._names_owners = self._names_owners or self.client.synced_last()
        self._synced_step = step if self._loops else None
        accelerator.wait_for_everyone()

    def finish(self, rollouts: list[Rollout], step: int) -> None:
        """Ends what `serve` began. Raises unless every token came from the weights it served."""
        version = self.version_at(step)
        labelled = all((r.versions[r.generated] == version).all() for r in rollouts)
        # Gathering also waits for all ranks, so that the main process looks after the last token.
        if not all(gather_object([labelled])) or not self._is_ours():
            raise SamplerError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "another client synced weights while this trainer was generating; "
                "give each trainer its own sampler",
            )
        if self._sleep:
            if self._accelerator.is_main_process:
                self.client.sleep()
            self._accelerator.wait_for_everyone()

    def _is_ours(self) -> bool:
        """Whether nobody has synced since we did, not even through the same client."""
        client, report = self.client, self._report
        ours = not self._accelerator.is_main_process or (
            report is not None
            and client.last_sync is report
            and client.status().weight_version == report.version
            and (not self._names_owners or client.synced_last())
        )
        return all(gather_object([ours]))
