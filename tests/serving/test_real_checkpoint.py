"""A published MoE checkpoint, served in float32, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.servers import serve
from tests.tiny import assert_same_routes, reference
from trainer_bridge import SamplerClient

pytestmark = pytest.mark.slow

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FLAGS = "--dtype", "float32", "--kv-tokens", 4096, "--max-model-len", 1024
QUESTIONS = [
    "A baker packs 84 rolls into bags of 6 and sells 9 bags. How many bags are left?",
    "A bus ticket costs $3. Noor rides twice a day for 5 days. How much does she spend?",
    "A tank holds 120 litres and leaks 8 litres an hour. After how many hours is it half full?",
]


def check_against_transformers(questions, max_new_tokens=24):
    """Returns the rollouts and the largest log-probability gap."""
    chats = [[{"role": "user", "content": question}] for question in questions]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def render():
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    with (
        serve(MODEL, *FLAGS, plain=True) as server,
        SamplerClient(server.address) as client,
    ):
        # The template writes today's date, and midnight may pass.
        earlier = render()
        groups = client.generate(chats, max_new_tokens=max_new_tokens, temperature=0, routes=True)
        later = render()

    # Loaded only now, so that one copy of the weights is in memory at a time.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    gap = 0.0
    for [rollout], *prompts in zip(groups, earlier, later, strict=True):
        assert rollout.prompt_ids in prompts
        expected = reference(model, rollout.prompt_ids + rollout.token_ids)
        start = len(rollout.prompt_ids) - 1
        assert rollout.token_ids == expected.logits[start:-1].argmax(-1).tolist()
        assert len(rollout.token_ids) == max_new_tokens or rollout.finish_reason == "stop"
        assert rollout.text == tokenizer.decode(rollout.token_ids, skip_special_tokens=True)
        assert_same_routes(rollout.routes, expected)
        gap = max(gap, np.abs(rollout.logprobs - expected.logprobs[start:]).max())
    assert gap < 1e-3
    return [group[0] for group in groups], gap


def test_granite_answers_as_in_transformers():
    check_against_transformers(QUESTIONS)
