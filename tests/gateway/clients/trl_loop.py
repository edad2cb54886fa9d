"""TRL's AsyncRolloutLoop, until it has given the trainer a group.

Takes URL MODEL, and optionally a saved adapter, which TRL's own code first publishes.
"""

import json
import queue
import random
import sys
import tempfile
import threading
from types import SimpleNamespace

from accelerate import Accelerator, PartialState
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, RolloutSample

from tests.gateway.cases import CHAT

SETTINGS = {"temperature": 0.8, "max_completion_length": 10, "num_generations": 4}
SETTINGS |= {"max_staleness": 1}


def token_sum(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def publish(config, model, adapter):
    """Three syncs by the trainer's methods. The whole trainer needs FlashAttention."""
    policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), adapter)
    trainer = SimpleNamespace(
        args=config,
        model=policy,
        accelerator=Accelerator(),
        vllm_client=AsyncVLLMClient(config.vllm_server_base_url),
        rollout_worker=None,
        model_version=0,
        _adapter_name="default",
        _lora_name="policy",
        _lora_dir=f"{adapter}-published",
    )
    assert AsyncGRPOTrainer._init_lora_sync(trainer, policy)
    for _ in range(3):
        AsyncGRPOTrainer._sync_weight_lora(trainer, 0.0)
    return trainer.model_version


def main(folder, url, model, adapter=None):
    PartialState()
    config = AsyncGRPOConfig(
        folder, vllm_server_base_url=url, use_cpu=True, bf16=False, score_centering=True, **SETTINGS
    )
    tokenizer, samples, failed = (
        AutoTokenizer.from_pretrained(model),
        queue.Queue(),
        threading.Event(),
    )
    version = publish(config, model, adapter) if adapter else 0
    loop = AsyncRolloutLoop(
        config,
        model_name=model,
        lora_name=adapter and "policy",
        dataset=Dataset.from_list([{"prompt": CHAT}]),
        reward_funcs=[token_sum],
        processing_class=tokenizer,
        eos_token_ids=[tokenizer.eos_token_id],
        rollout_buffer=samples,
        model_version_value=SimpleNamespace(value=version),
        token_allowance=SimpleNamespace(value=1),
        heartbeat_value=SimpleNamespace(value=0.0),
        failed_event=failed,
        exception_info_queue=queue.Queue(),
        metrics_queue=queue.Queue(),
    )
    random.seed(0)  # It draws each request's seed from here.
    threading.Thread(target=loop._run, daemon=True).start()
    group = []
    while len(group) < config.num_generations:
        if isinstance(sample := samples.get(timeout=120), RolloutSample):
            names = (
                "input_ids",
                "completion_mask",
                "old_log_probs",
                "sampler_ids",
                "sampler_log_probs",
            )
            group.append({name: getattr(sample, name).tolist() for name in names})
    print(json.dumps({"group": group, "kv_cap": loop._kv_cap}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output:
        main(output, *sys.argv[1:])
