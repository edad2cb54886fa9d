"""A small TRL run on the digit model."""

import os
from unittest.mock import patch

from datasets import Dataset
from trl import GRPOConfig

from trainer_bridge.trl import SamplerGRPOTrainer

PROMPTS = [
    " ".join(str((last + i) % 5) for i in range(-n, 1)) for n in range(3) for last in range(5)
]
DEFAULTS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 2,
    "learning_rate": 2e-3,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 40,
    "num_generations": 8,
    "max_completion_length": 3,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def repeats_the_last_digit(prompts, completions, **_):
    return [float(c[:1] == p[-1]) for p, c in zip(prompts, completions, strict=True)]


def dataset(prompts=PROMPTS):
    return Dataset.from_dict({"prompt": prompts})


def new_trainer(folder, address, out, options=None, **config):
    """`options` go to the trainer, and `config` to GRPOConfig."""
    defaults = {"model": str(folder), "sampler": address, "train_dataset": dataset()}
    defaults |= {"reward_funcs": repeats_the_last_digit}
    with patch.dict(os.environ, CI="1"):  # Turns off TRL's telemetry.
        args = GRPOConfig(str(out), **DEFAULTS | config)
        return SamplerGRPOTrainer(args=args, **defaults | (options or {}))


def logged(trainer, name):
    values = [row[name] for row in trainer.state.log_history if name in row]
    assert values
    return values


def join_two_ranks(port, rank):
    """Sets what a launcher would."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK=rank, LOCAL_RANK=rank)
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
