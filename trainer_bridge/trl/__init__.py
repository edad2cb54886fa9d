"""TRL's GRPO trainer, with its rollouts from a sampler. Needs the `trl` extra.

This overrides private methods, because TRL's `rollout_func` cannot carry routes to the loss and
has no place for a weight sync. The extra therefore pins TRL's minor version.
"""

from trainer_bridge.trl.trainer import SamplerGRPOTrainer

__all__ = ["SamplerGRPOTrainer"]
