"""A model that thinks and calls tools, and checks on its episodes."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from tests.servers import serve
from tests.serving.tokenizer import VOCAB_SIZE, byte_level_tokenizer
from tests.tiny import assert_same_routes, reference_for, save_tiny, tiny_model
from trainer_bridge import SamplerClient

MAX_MODEL_LEN = 1024
PROMPT = [5, 17, 33, 90, 41]
# As Qwen3's does, it drops the thoughts of turns before the last question, writes an empty thought
# into a final turn that has none, and puts a run of tools' replies into one turn of the user's.
TEMPLATE = """\
{%- set question = namespace(at=0) %}
{%- for m in messages if m.role == 'user' %}{% set question.at = messages.index(m) %}{% endfor %}
{%- if tools %}<s>system: {{ tools | tojson }}<end>{{ '\\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {%- if loop.previtem.role != 'tool' %}<s>user:{% endif %} [{{ m.content }}]
    {%- if loop.last or loop.nextitem.role != 'tool' %}<end>{{ '\\n' }}{% endif %}
  {%- elif m.role == 'assistant' %}
    {%- set thought, _, answer = m.content.rpartition(')') %}<s>assistant:
    {%- if loop.index0 > question.at and (thought or loop.last) %}{{ thought or '(' }}){% endif %}
    {{- answer }}
    {%- for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>{{ '\\n' }}
  {%- elif m.role == 'user' %}<s>user: {{ m.content }}<end>{{ '\\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<s>assistant:{{ '()' if enable_thinking is false }}{% endif %}"""


def thinking_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@contextmanager
def serve_agent(folder, *flags, **options):
    """`models` are the checkpoint's weights, and others to sync."""
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": MAX_MODEL_LEN}
    models = [save_tiny(folder, "qwen3_moe", **sizes), tiny_model("qwen3_moe", 1, **sizes)]
    tokenizer = thinking_tokenizer()
    tokenizer.save_pretrained(folder)
    with (
        serve(folder, "--kv-tokens", 16384, *flags, **options) as server,
        SamplerClient(server.address) as client,
    ):
        yield SimpleNamespace(server=server, client=client, models=models, tokenizer=tokenizer)


def all_ids(rollout):
    return rollout.prompt_ids + rollout.token_ids


def assert_follows(episode, model):
    """Its drawn tokens and all of its routes are what transformers makes of its whole text."""
    expected = reference_for(episode, model, episode.temperature)
    drawn = episode.generated
    logprobs = expected.logprobs[len(episode.prompt_ids) - 1 :]
    np.testing.assert_allclose(episode.logprobs[drawn], logprobs[drawn], atol=2e-4)
    assert not episode.logprobs[~drawn].any() and (episode.versions[~drawn] == -1).all()
    assert_same_routes(episode.routes, expected)


def assert_begins_with(later, earlier):
    assert later.prompt_ids == earlier.prompt_ids
    for name in ("token_ids", "logprobs", "versions", "generated", "routes"):
        before = getattr(earlier, name)
        assert np.array_equal(getattr(later, name)[: len(before)], before), name


def cut(rollout, length):
    """What an abort would have returned after `length` tokens of the latest turn."""
    end = rollout.turn_start + length
    names = "token_ids", "logprobs", "versions", "top_token_ids", "top_logprobs"
    arrays = {n: getattr(rollout, n)[:end] for n in names if getattr(rollout, n) is not None}
    routes = rollout.routes[: len(rollout.prompt_ids) + end - 1]
    return replace(rollout, **arrays, routes=routes, finish_reason="abort")
