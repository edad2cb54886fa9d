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

_TAKEN_OVER = (
    "another client synced weights while this trainer was generating; "
    "give each trainer its own sampler"
)
_ADAPTER_TAKEN = (
    "another client has synced the adapter {!r}, or has replaced the base weights; "
    "give each trainer its own adapter name, on a sampler that serves their base"
)


class SamplerLink:
    """Every rank makes the same calls. The main process's client speaks for all of them."""

    def __init__(
        self,
        client: SamplerClient,
        accelerator: Any,
        options: SyncOptions,
        sleep: bool,
        adapter: str | None,
    ) -> None:
        """With `adapter`, it syncs only the model's adapter, under that name."""
        self.client, self._accelerator, self.adapter = client, accelerator, adapter
        self._options, self._sleep = options, sleep
        self._loops = 0
        self._synced_step: int | None = None
        self._report: SyncReport | None = None
        self._version: int | None = None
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
            options: Any = self._options | {"version": self.version_at(step)}
            if self.adapter is None:
                self.client.sync_weights(model, **options)
            else:
                self.client.sync_adapter(self.adapter, model, **options)
            self._version = options["version"]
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
            cause = _TAKEN_OVER if self.adapter is None else _ADAPTER_TAKEN.format(self.adapter)
            raise SamplerError(grpc.StatusCode.FAILED_PRECONDITION, cause)
        if self._sleep:
            if self._accelerator.is_main_process:
                self.client.sleep()
            self._accelerator.wait_for_everyone()

    def _is_ours(self) -> bool:
        return all(gather_object([not self._accelerator.is_main_process or self._synced_last()]))

    def _synced_last(self) -> bool:
        """Whether nobody has synced since we did, not even through the same client."""
        client, report = self.client, self._report
        if self.adapter is not None:  # The client's latest report may be another adapter's.
            version = client.status().adapters.get(self.adapter)
            return version == self._version and client.synced_last(adapter=self.adapter)
        return (
            report is not None
            and client.last_sync is report
            and client.status().weight_version == report.version
            and (not self._names_owners or client.synced_last())
        )
