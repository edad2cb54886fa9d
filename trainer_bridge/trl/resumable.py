"""Makes a GRPO run that resumes from a checkpoint equal an unbroken one.

TRL alone loses the weights that transformers saves in another layout, such as the experts. It also
loses the data order after the first epoch, rollouts that have not been trained on yet, and a
reference model that follows the policy.
"""

import warnings
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from trl.trainer.grpo_trainer import GRPOTrainer

from trainer_bridge.records import load_rollouts, save_rollouts
from trainer_bridge.trl import saved_weights

_VERSION = 1
_REFERENCE, _UNFROZEN = "reference_model.pt", "unfrozen_weights.pt"


class ResumableGRPOTrainer(GRPOTrainer):
    args: Any
    model: Any
    _buffered_inputs: Any
    _step: int

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # Rollouts that an earlier call left over may come from other weights.
        self._step, self._buffered_inputs = 0, None
        self._data_order: Any = None
        self._saved_at: tuple[int, Path] | None = None
        return super().train(*args, **kwargs)

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        self._data_order = super()._get_train_sampler(dataset)
        return self._data_order

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epochs, steps = super()._init_training_state(*args, **kwargs)
        # Each epoch draws its shuffle from one generator, so draw those of the finished epochs.
        for _ in range(epochs if self._data_order is not None else 0):
            next(iter(self._data_order), None)
        return epochs, steps

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]
        # A checkpoint of an epoch's last step precedes that epoch's evaluation, which draws seeds
        # and which a resumed run skips.
        epoch_is_whole = float(self.state.epoch or 0).is_integer()
        if self._saved_at and self._saved_at[0] == self.state.global_step and epoch_is_whole:
            self._save_rng_state(str(self._saved_at[1]))

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank calls this for a resumable checkpoint, before `Trainer` marks it complete."""
        super()._save_rng_state(output_dir)
        folder = Path(output_dir)
        if self._saved_at != (self.state.global_step, folder):
            self._saved_at = self.state.global_step, folder
            self._save_batches(folder)
            if self.args.sync_ref_model:
                self._save_tensors(self._reference_weights(), folder / _REFERENCE)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if _internal_call and output_dir and (unfrozen := self._unfrozen_weights()):
            self._save_tensors(unfrozen, Path(output_dir) / _UNFROZEN)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        if self.is_fsdp_enabled:  # Its checkpoints keep the model's own layout.
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            saved_weights.restore_model(self._unwrapped(self.model), folder)
        self._restore_tensors(self._unfrozen_weights(), folder / _UNFROZEN)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()  # The main process may still be writing it.
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[no-untyped-call]
        if checkpoint is None:
            return
        if self.args.sync_ref_model:
            self._restore_tensors(self._reference_weights(), Path(checkpoint) / _REFERENCE)
        if not self.args.ignore_data_skip:
            self._restore_batches(Path(checkpoint))

    def _unwrapped(self, model: Any) -> Any:
        return self.accelerator.unwrap_model(model, keep_torch_compile=False)

    def _reference_weights(self) -> dict[str, Tensor]:
        return dict(self._unwrapped(self.ref_model).state_dict())

    def _unfrozen_weights(self) -> dict[str, Tensor]:
        return saved_weights.trained_outside_adapters(self._unwrapped(self.model))

    def _save_tensors(self, tensors: dict[str, Tensor], path: Path) -> None:
        saved_weights.save_tensors(tensors, path, write=self.args.should_save)

    def _restore_tensors(self, tensors: dict[str, Tensor], path: Path) -> None:
        if tensors and path.exists():
            saved_weights.restore_tensors(tensors, path)
        elif tensors:
            _warn_of_difference(f"{path} is missing, so those weights keep their present values")

    def _batch_layout(self) -> list[int]:
        """Saved batches only fit a run that cuts and uses its rollouts in the same way."""
        args = self.args
        sizes = [args.world_size, args.per_device_train_batch_size, args.steps_per_generation]
        return [*sizes, args.gradient_accumulation_steps, args.num_iterations, int(args.beta != 0)]

    def _has_batches_left(self, step: int) -> bool:
        return bool(step % (self.args.steps_per_generation * self.num_iterations))

    def _batches_path(self, folder: Path) -> Path:
        return folder / f"batches_{self.args.process_index}.pt"

    def _save_batches(self, folder: Path) -> None:
        path = self._batches_path(folder)
        batches = self._buffered_inputs if self._has_batches_left(self._step) else []
        if batches:
            rollouts = [rollout for batch in batches for rollout in batch["rollouts"]]
            save_rollouts(path.with_suffix(".parquet"), rollouts)
        tensors = [batch | {"rollouts": None} for batch in batches]
        state = {"step": self._step, "layout": self._batch_layout(), "batches": tensors}
        torch.save({"version": _VERSION, **state}, path)

    def _restore_batches(self, folder: Path) -> None:
        path = self._batches_path(folder)
        state = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None
        if state and state["version"] > _VERSION:
            raise ValueError(f"{path} has version {state['version']}, which is too new")
        # Ranks that disagreed on whether to generate would hang.
        fits = state is not None and state["layout"] == self._batch_layout()
        if not all(gather_object([fits])) or state is None:
            step = self.state.global_step * self.args.gradient_accumulation_steps
            if self._has_batches_left(step):
                _warn_of_difference(f"{folder} has no rollouts that fit, so new ones are sampled")
            return
        self._step = state["step"]
        self._buffered_inputs = send_to_device(state["batches"], self.accelerator.device)
        if self._buffered_inputs:
            rollouts = iter(load_rollouts(path.with_suffix(".parquet")))
            for batch in self._buffered_inputs:
                batch["rollouts"] = [next(rollouts) for _ in batch["completion_ids"]]


def _warn_of_difference(cause: str) -> None:
    warnings.warn(f"this run will differ from an unbroken one: {cause}", stacklevel=3)
