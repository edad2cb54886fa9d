"""`chat_options`, and the messages between turns under the templates of real models."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sampler.errors import InvalidRequestError
from sampler.frontend.chat import ChatTemplate
from sampler.frontend.tokenizer import Tokenizer
from sampler.serving.requests import generate_call
from tests.checks import refused
from tests.serving.tokenizer import byte_level_tokenizer
from trainer_bridge import calls

QUESTION = [{"role": "user", "content": "What is 5 + 7?"}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 5, "b": "LAST"}}}
REPLIES = [{"role": "tool", "name": "add", "content": text} for text in ("12", "thirteen")]


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (QUESTION, {"tools": [add], "enable_thinking": False}),
        (QUESTION, {"tools": [{"name": "add"}], "add_generation_prompt": False}),
        ([*QUESTION, {"role": "assistant", "content": "It is"}], {"continue_final_message": True}),
    ],
)
def test_options_give_the_prompt_that_transformers_gives(agent, client, messages, options):
    def rendered(chat, **options):
        options.setdefault("add_generation_prompt", "continue_final_message" not in options)
        return agent.tokenizer.apply_chat_template(chat, return_dict=False, **options)

    groups = client.generate([messages, QUESTION], max_new_tokens=1, chat_options=[options, None])
    assert groups[0][0].prompt_ids == rendered(messages, **options) != rendered(messages)
    assert groups[1][0].prompt_ids == rendered(QUESTION)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokenize": True}, "cannot set 'tokenize'"),
        ({"chat_template": "{{ 1 }}"}, "must name one of the checkpoint's"),
        ({"tools": [lambda: 0]}, "cannot be written as JSON"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "template refused"),
        ([{}, {}], "2 entries for 1 prompts"),
    ],
)
def test_bad_options_are_named(client, options, cause):
    with refused("INVALID_ARGUMENT", cause):
        client.generate([QUESTION], chat_options=options)


def test_top_k_of_minus_one_is_off(client):
    [[rollout]] = client.generate([[5]], max_new_tokens=1, top_k=-1)
    assert (rollout.top_k, rollout.support_sizes) == (0, None)


def as_served(messages, **options):
    request = calls.generation([messages], chat_options=options).request
    return generate_call(request.SerializeToString(), 4096, True)[0].prompts[0].content


def real_template(name, *ends):
    """One of those that TRL ships, on a tokenizer that has its markup as whole tokens."""
    if (trl := find_spec("trl")) is None:
        pytest.skip("needs TRL")
    source = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(sorted({*ends, *re.findall(r"<\|\w+\|>", source)}), special_tokens=True)
    tokenizer.chat_template = source
    eos_ids = frozenset(tokenizer.convert_tokens_to_ids(ends))
    return tokenizer, ChatTemplate(Tokenizer(tokenizer), eos_ids)


@pytest.mark.parametrize(
    ("name", "ends_answer", "ends_call"),
    [
        ("qwen3", "<|im_end|>", "<|im_end|>"),
        ("qwen3_thinking_2507", "<|im_end|>", "<|im_end|>"),
        ("qwen3_coder", "<|im_end|>", "<|im_end|>"),
        ("qwen2_5", "<|im_end|>", "<|im_end|>"),
        ("llama3_1", "<|eot_id|>", "<|eot_id|>"),
        ("glm4moe", "<|user|>", "<|observation|>"),
        ("gptoss", "<|return|>", "<|call|>"),
    ],
)
def test_a_suffix_is_how_the_whole_chat_goes_on(name, ends_answer, ends_call):
    tokenizer, template = real_template(name, ends_answer, ends_call)
    options = {"tools": [add], "enable_thinking": False}
    for turn, messages, end in (
        ({"content": "<think>Hm.</think>It is LAST"}, QUESTION, ends_answer),
        ({"content": "", "tool_calls": [CALL]}, REPLIES, ends_call),
    ):
        chat = [*QUESTION, {"role": "assistant", **turn}, *messages]
        whole = tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, **options
        )
        after_turn = whole.rpartition("LAST")[2]
        from_end = after_turn[after_turn.index("<|") :]
        suffixes = [
            tokenizer.decode(template.encode_suffix(as_served(messages, **options), last_token))
            for last_token in (tokenizer.convert_tokens_to_ids(end), 100)
        ]
        # A turn that was cut off lacks the token that ends it.
        assert suffixes == [from_end.partition("|>")[2], from_end]


def test_what_a_template_would_drop_is_refused():
    _, template = real_template("smollm2", "<|im_end|>")
    with pytest.raises(InvalidRequestError, match="no place for tools"):
        template.encode(as_served(QUESTION, tools=[add]))
    _, template = real_template("gptoss", "<|return|>", "<|call|>")
    with pytest.raises(InvalidRequestError, match="needs the tool's 'name'"):
        template.encode_suffix(as_served([{"role": "tool", "content": "12"}]), 100)


def test_given_text_gains_no_space_under_sentencepiece():
    backend = Backend(models.BPE({piece: i for i, piece in enumerate("▁\nab")}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert tokenizer.encode("ab") == [0, 2, 3]
    assert [tokenizer.encode_continuation(text) for text in ("ab", " ab")] == [[2, 3], [0, 2, 3]]
