"""Compares a resumed run with an unbroken one.

As a program, it is one of two ranks doing so: FOLDER ADDRESS OUT PORT [ADAPTER] RANK.
"""

import sys
from pathlib import Path

import torch
from accelerate import PartialState
from peft import LoraConfig

from tests.trainer_bridge.trl.cases import PROMPTS, dataset, join_two_ranks, logged, new_trainer
from trainer_bridge import SamplerClient
from trainer_bridge.sync.sources import gather

# Two generations make an epoch.
SMALL = {"per_device_train_batch_size": 8, "num_generations": 4, "gradient_checkpointing": False}


class Recording(SamplerClient):
    """Ranks go in order: on a CPU, a logprob's last bits depend on its batch."""

    def __init__(self, address):
        super().__init__(address)
        self.calls = []

    def generate(self, *args, **kwargs):
        with PartialState().main_process_first():
            groups = super().generate(*args, **kwargs)
        rollouts = [rollout for group in groups for rollout in group]
        self.calls.append(
            [(r.prompt_ids, r.seed, r.token_ids, r.versions.tolist()) for r in rollouts]
        )
        return groups


def lora(**options):
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    return LoraConfig(**{"target_modules": ["q_proj"], "target_parameters": experts} | options)


def uneven_reward(completion_ids, **_):
    """Differs within nearly every group, so that every step has a gradient."""
    return [float(sum((i + 1) * token for i, token in enumerate(ids))) for ids in completion_ids]


def weights(model):
    return {name: gather(weight).clone() for name, weight in model.state_dict().items()}


def assert_resumes(folder, address, out, resume_at, options=dict, **config):
    """`options` makes each trainer's own arguments. The second starts at step `resume_at`."""
    config = SMALL | {"save_strategy": "steps", "save_steps": resume_at} | config
    runs = []
    for checkpoint in None, str(out / "unbroken" / f"checkpoint-{resume_at}"):
        with Recording(address) as client:
            common = {"reward_funcs": uneven_reward, "train_dataset": dataset(PROMPTS[:4])}
            arguments = common | {"sampler": client} | options()
            place = out / ("resumed" if checkpoint else "unbroken")
            trainer = new_trainer(folder, address, place, arguments, **config)
            trainer.train(resume_from_checkpoint=checkpoint)
            with PartialState().main_process_first():
                served = client.score([[0, 1, 2, 3]], adapter=arguments.get("adapter"))[0]
            runs.append((trainer, client.calls, served))
            trainer.accelerator.wait_for_everyone()
    (unbroken, all_calls, expected), (resumed, calls, served) = runs
    assert min(logged(unbroken, "grad_norm")) > 0
    torch.testing.assert_close(weights(resumed.model), weights(unbroken.model), rtol=0, atol=0)
    assert calls and calls == all_calls[-len(calls) :]
    assert served.versions.tolist() == expected.versions.tolist()
    assert served.logprobs.tolist() == expected.logprobs.tolist()
    for name in ("loss", "grad_norm", *(["kl"] if config.get("beta") else [])):
        assert logged(resumed, name) == logged(unbroken, name)


if __name__ == "__main__":
    folder, address, out, port, *adapter, rank = sys.argv[1:]
    join_two_ranks(port, rank)
    config = {"num_iterations": 2, "max_steps": 7, "per_device_train_batch_size": 4}
    config |= {"beta": 0.1, "sync_ref_model": not adapter, "ref_model_sync_steps": 2}

    def options():
        return {"adapter": adapter[0], "peft_config": lora()} if adapter else {}

    assert_resumes(folder, address, Path(out), 5, options, **config)
    torch.distributed.destroy_process_group()
