"""The GRPO update, with expert replay and exact mode, and its checkpoint."""

from contextlib import nullcontext
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn

from trainer_bridge import (
    Mismatch,
    MismatchWatchdog,
    Rollout,
    Status,
    collate,
    exact_logprobs,
    make_exact,
    measure_mismatch,
    replay_routes,
    token_logprobs,
)

CLIP = 0.2
CHECKPOINT_VERSION = 1


class Learner:
    def __init__(
        self,
        model: nn.Module,
        accelerator: Accelerator,
        *,
        learning_rate: float,
        micro_batch: int,
        entropy_bonus: float = 0.0,
    ) -> None:
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        optimizer = torch.optim.AdamW(
            self.trained.values(), learning_rate, betas=(0.9, 0.99), weight_decay=0
        )
        self.model, self.optimizer = accelerator.prepare(model.train(), optimizer)
        self.accelerator = accelerator
        self.micro_batch = micro_batch
        self.entropy_bonus = entropy_bonus
        self.steps = 0
        self.exact = False
        self.watchdog: MismatchWatchdog | None = None

    def match(self, sampler: Status, *, exact: bool = True, merge_lora: bool = True) -> None:
        """Watches for a mismatch. On a GPU, `exact` removes it by using the sampler's kernels.

        Turn `merge_lora` off for a model that is synced with `sync_adapter`.
        """
        autocast = self.accelerator.mixed_precision != "no"
        self.watchdog = MismatchWatchdog(self.model, sampler, autocast=autocast)
        if exact and sampler.bit_exact and self.accelerator.device.type == "cuda":
            dtype = getattr(torch, sampler.dtype)
            make_exact(
                self.model, dtype=dtype, expert_dtype=sampler.expert_dtype, merge_lora=merge_lora
            )
            self.exact = True

    def step(self, groups: list[list[Rollout]], rewards: list[list[float]]) -> dict[str, float]:
        """One optimizer step on this process's groups. Returns metrics over all processes."""
        accelerator, size = self.accelerator, self.micro_batch
        rollouts = [rollout for group in groups for rollout in group]
        for rollout in rollouts:
            if rollout.finish_reason in ("abort", "error"):
                raise RuntimeError(f"a rollout ended with {rollout.finish_reason} {rollout.error}")
        scores = torch.tensor(rewards, dtype=torch.float32, device=accelerator.device)
        advantages = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)
        versions = gather_object([r.versions[r.generated] for r in rollouts])
        tokens = max(1, sum(map(len, versions)))

        reports = []
        for start in range(0, len(rollouts), size):
            part = slice(start, start + size)
            is_last = part.stop >= len(rollouts)
            with nullcontext() if is_last else accelerator.no_sync(self.model):
                # DDP averages over processes; the loss is a mean over all their tokens.
                weight = accelerator.num_processes / tokens
                reports.append(self.backward(rollouts[part], advantages.flatten()[part], weight))
        gradient_norm = accelerator.clip_grad_norm_(self.trained.values(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

        mismatch = Mismatch.combine(gather_object(reports))
        staleness = sum(int((self.steps - drawn).sum()) for drawn in versions) / tokens
        self.steps += 1
        return {
            "reward": float(accelerator.gather(scores).mean()),
            "length": tokens / len(versions),
            "gradient_norm": float(gradient_norm),
            "kl": mismatch.kl,
            "max_gap": mismatch.max_gap,
            "routes_differing": mismatch.routes_differing,
            "staleness": staleness,
        }

    def backward(self, rollouts: list[Rollout], advantages: Tensor, weight: float) -> Mismatch:
        batch = collate(rollouts).to(self.accelerator.device)
        with replay_routes(self.model, batch.routes) as router_choices:
            if self.exact:
                logprobs = exact_logprobs(self.model, batch).logprobs
            else:
                logprobs = token_logprobs(self.model(**batch.model_inputs()).logits, batch)
            # Taking the ratio against the sampler's own figures also corrects for stale weights.
            ratio = (logprobs - batch.logprobs).exp()
            advantage = advantages[:, None] - self.entropy_bonus * batch.logprobs
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            self.accelerator.backward(-weight * gain[batch.completion_mask].sum())
        if self.watchdog:
            self.watchdog.check(logprobs, batch, self.steps)
        return measure_mismatch(logprobs, batch, router_choices=router_choices)

    def save(self, path: Path) -> None:
        """Writes, whole or not at all, only what training changes: little under LoRA."""
        state = {"weights": self.trained, "optimizer": self.optimizer.state_dict()}
        partial = path.with_suffix(".partial")
        torch.save({"version": CHECKPOINT_VERSION, "steps": self.steps, **state}, partial)
        partial.replace(path)

    def load(self, path: Path) -> None:
        state = torch.load(path, map_location="cpu")
        if state["version"] > CHECKPOINT_VERSION:
            raise ValueError(f"{path} has checkpoint version {state['version']}, which is too new")
        shapes = [{n: p.shape for n, p in w.items()} for w in (state["weights"], self.trained)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{path} was saved with another model or --lora-rank")
        for name, parameter in self.trained.items():
            parameter.detach().copy_(state["weights"][name])
        # The moments come from the file, the learning rate from this run.
        self.optimizer.load_state_dict(
            self.optimizer.state_dict() | {"state": state["optimizer"]["state"]}
        )
        self.steps = state["steps"]
