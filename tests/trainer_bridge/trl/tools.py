"""Lets the digit model call a tool by chance: one of its words is a whole call.

As a program, it is one of two ranks: FOLDER ADDRESS OUT PORT RANK.
"""

import sys

import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.trainer_bridge.trl.cases import dataset, join_two_ranks, logged, new_trainer

CALL = '<call>{"name":"count","arguments":{"up_to":2}}</call>'
TEMPLATE = (
    "{% for m in messages %}{{ '<model> ' if m.role == 'assistant' }}{{ m.content }} "
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call> {% endfor %}"
    "<end> {% endfor %}{{ '<model> ' if add_generation_prompt }}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<model>",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<end>", "content": "text"},
    },
}


def count(up_to: int) -> str:
    """Counts from 0.

    Args:
        up_to: The last number.
    """
    return " ".join(map(str, range(up_to + 1)))


def wrote_ones(completion_ids, **_):
    return [float(ids.count(1)) for ids in completion_ids]


def tool_options(**options):
    """Arguments for the trainer."""
    words = [*"012", CALL, "<model>", "<unknown>", "<end>"]
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE
    )
    tokenizer.response_template = RESPONSE_TEMPLATE
    chats = dataset([[{"role": "user", "content": text}] for text in ("0", "1 2", "2", "0 0 1")])
    defaults = {"processing_class": tokenizer, "train_dataset": chats, "reward_funcs": wrote_ones}
    return defaults | options


if __name__ == "__main__":
    folder, address, out, port, rank = sys.argv[1:]
    join_two_ranks(port, rank)
    options = tool_options(tools=[count], sleep=True)
    trainer = new_trainer(
        folder, address, out, options, per_device_train_batch_size=8, max_completion_length=40
    )
    trainer.max_tool_calling_iterations = 3 * int(rank)  # Rank 0 has only first turns.
    trainer.train()
    assert any(rollout.turn_start for rollout in trainer._rollouts) == (rank == "1")
    assert max(logged(trainer, "mismatch/max_gap")) < 1e-3
    dist.destroy_process_group()
