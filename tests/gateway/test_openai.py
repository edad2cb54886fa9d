"""OpenAI's own client against a server, with gRPC and transformers as the references."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.gateway.cases import CHAT, MAX_MODEL_LEN, PROMPT, SCRIPT, assert_close
from tests.serving.test_text import byte_fallback_tokenizer
from tests.tiny import reference

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on completions.

IDS = {"return_token_ids": True, "ignore_eos": True}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
SCRIPTED = {"return_token_ids": True, "chat_template_kwargs": {"opening": SCRIPT[0]}}


@pytest.fixture
def complete(api, served):
    def create(prompt=PROMPT, seed=7, extra=IDS, **options):
        return api.completions.create(
            model=served.name, prompt=prompt, seed=seed, extra_body=extra, **options
        )

    return create


@pytest.fixture
def chat(api, served):
    def create(messages=CHAT, seed=7, extra=IDS, **options):
        return api.chat.completions.create(
            model=served.name, messages=messages, seed=seed, extra_body=extra, **options
        )

    return create


def test_the_model_is_listed_and_no_other_is_served(api, served):
    [card] = api.models.list().data
    assert (card.id, card.max_model_len) == (served.name, MAX_MODEL_LEN)
    with pytest.raises(openai.NotFoundError, match="not 'my-adapter'") as raised:
        api.completions.create(model="my-adapter", prompt=PROMPT)
    assert raised.value.param == "model"


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 0}])
def test_completions_are_those_of_grpc_prompt_by_prompt(complete, served, tokenizer, settings):
    prompts, extra = ["seven sheep", "twelve goats"], IDS | {"top_k": 40}
    result = complete(prompts, n=3, max_tokens=9, logprobs=0, extra=extra, **settings)
    options = {"n": 3, "max_new_tokens": 9, "ignore_eos": True, "top_k": 40, **settings}
    expected = [rollout for prompt in prompts for rollout in served.expected(prompt, **options)]
    assert [choice.index for choice in result.choices] == list(range(6))
    for choice, rollout in zip(result.choices, expected, strict=True):
        assert (choice.prompt_token_ids, choice.text) == (rollout.prompt_ids, rollout.text)
        assert (choice.token_ids, choice.finish_reason) == (rollout.token_ids, "length")
        assert choice.logprobs.tokens == [tokenizer.decode([t]) for t in rollout.token_ids]
        assert_close(choice.logprobs.token_logprobs, rollout.logprobs)
    prompt_tokens = sum(map(len, tokenizer(prompts).input_ids))
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (prompt_tokens, 54)


def test_a_lone_completion_has_the_bits_of_grpc(complete, served):
    [choice], [rollout] = complete(logprobs=0).choices, served.expected(max_new_tokens=16)
    assert np.float32(choice.logprobs.token_logprobs).tobytes() == rollout.logprobs.tobytes()


def test_samples_without_a_seed_differ(complete):
    draws = [complete(seed=seed).choices[0].token_ids for seed in (None, None, -1, -1)]
    assert len(set(map(tuple, draws))) == 4


def test_an_echo_scores_the_prompt_as_transformers_does(complete, model, tokenizer):
    text = "a farmer counts seven sheep"
    extra = {"prompt_logprobs": 0, "return_tokens_as_token_ids": True}
    [choice] = complete(text, echo=True, logprobs=0, max_tokens=0, extra=extra).choices
    ids = tokenizer.encode(text)
    expected = reference(model, ids).logprobs
    assert (choice.text, choice.logprobs.tokens) == (text, [f"token_id:{token}" for token in ids])
    assert choice.logprobs.token_logprobs[0] is choice.prompt_logprobs[0] is None
    assert_close(choice.logprobs.token_logprobs[1:], expected)
    pairs = zip(choice.prompt_logprobs[1:], ids[1:], strict=True)
    assert_close([entries[str(token)]["logprob"] for entries, token in pairs], expected)


def test_the_likeliest_tokens_are_those_of_transformers(complete, chat, model):
    as_ids = IDS | {"return_tokens_as_token_ids": True}
    [choice] = complete(logprobs=8, echo=True, extra=as_ids | {"prompt_logprobs": 8}).choices
    expected = torch.tensor(reference(model, PROMPT + choice.token_ids).logits[:-1]).log_softmax(-1)
    for top, row in zip(choice.logprobs.top_logprobs[1:], expected, strict=True):
        assert list(top)[:8] == [f"token_id:{token}" for token in row.topk(8).indices]
        assert_close(list(top.values()), row[[int(name[9:]) for name in top]])
    best = {token: entry["rank"] for token, entry in choice.prompt_logprobs[1].items()}
    assert best[str(expected[0].argmax().item())] == 1 and str(PROMPT[1]) in best

    chunks = chat(
        logprobs=True, top_logprobs=5, stream=True, max_tokens=4, extra=IDS | {"top_k": 2}
    )
    entries = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [len(entry.top_logprobs) for entry in entries] == [2] * 4
    assert_close([sum(np.exp(top.logprob) for top in e.top_logprobs) for e in entries], 1)


def joined(chunks, index):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    assert [c.finish_reason is None for c in choices] == [True] * (len(choices) - 1) + [False]
    return choices


def test_a_stream_adds_up_to_the_whole_completion(complete):
    options = {"n": 2, "max_tokens": 40, "logprobs": 0}
    whole = complete(**options)
    chunks = list(complete(stream=True, stream_options={"include_usage": True}, **options))
    assert len(chunks) > 3 and chunks[-1].usage == whole.usage
    for choice in whole.choices:
        pieces = joined(chunks, choice.index)
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [token for piece in pieces for token in piece.token_ids] == choice.token_ids
        offsets = [offset for piece in pieces for offset in piece.logprobs.text_offset]
        assert offsets == choice.logprobs.text_offset
        logprobs = [value for piece in pieces for value in piece.logprobs.token_logprobs]
        assert_close(logprobs, choice.logprobs.token_logprobs)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stops", "text"),
    [
        ({"stop": "add.\n</th"}, "\nI should "),
        (
            {"stop": ["never", "add.\n</th"], "include_stop_str_in_output": True},
            "".join(SCRIPT[1:3]),
        ),
        ({"stop_token_ids": [322]}, SCRIPT[1]),
        ({"skip_special_tokens": False}, "".join(SCRIPT[1:-1])),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "".join(SCRIPT[1:])),
    ],
)
def test_a_stop_is_cut_from_the_text_unless_it_is_asked_for(complete, stream, stops, text):
    result = complete(SCRIPT[0], temperature=0, stream=stream, extra=stops)
    pieces = joined(list(result) if stream else [result], 0)
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (text, "stop")


def test_text_in_any_pieces_keeps_its_first_space_and_whole_characters(tmp_path):
    """SentencePiece would drop that space. The tokens are bytes, but for two."""
    from sampler.gateway.bodies import Sampling
    from sampler.gateway.text import TextStream, Vocabulary

    byte_fallback_tokenizer().save_pretrained(tmp_path)
    vocabulary = Vocabulary(SimpleNamespace(folder=tmp_path, eos_token_ids=frozenset()))
    tokens, rng = [259, *"é€".encode(), 259, *"🐑€!".encode()], np.random.default_rng(0)
    for _ in range(30):
        stream = TextStream(vocabulary, Sampling(stop=["€!"]))
        *deltas, last = np.split(tokens, np.sort(rng.integers(len(tokens), size=4)))
        pieces = [stream.add(each.tolist()) for each in deltas]
        assert "".join(pieces) + stream.finish(last.tolist(), False) == " aé€ a🐑"


def test_a_chat_has_the_tokens_of_grpc(chat, served, tokenizer):
    parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
    result = chat(parts, n=2, max_completion_tokens=12, max_tokens=1, logprobs=True)
    assert result.prompt_token_ids == tokenizer.encode(
        tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True),
        add_special_tokens=False,
    )
    expected = served.expected(CHAT, n=2, max_new_tokens=12, ignore_eos=True)
    for choice, rollout in zip(result.choices, expected, strict=True):
        assert choice.token_ids == rollout.token_ids
        assert choice.message.content == tokenizer.decode(rollout.token_ids).strip()
        assert_close([entry.logprob for entry in choice.logprobs.content], rollout.logprobs)


def test_reasoning_and_tool_calls_are_parsed_and_can_be_sent_back(chat, tokenizer):
    [choice] = chat(tools=TOOLS, temperature=0, extra=SCRIPTED).choices
    message, [call] = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content) == ("I should add.", "One moment.")
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "add")
    assert json.loads(call.function.arguments) == {"a": 2, "b": 3}

    answer = {"role": "tool", "tool_call_id": call.id, "content": "5"}
    prompt = tokenizer.decode(chat([*CHAT, message, answer], max_tokens=1).prompt_token_ids)
    assert 'One moment.{"a": 2, "b": 3}<end>\n<|im_start|>tool\n5<end>' in prompt


def test_the_clients_stream_helper_rebuilds_the_same_message(api, served):
    with api.chat.completions.stream(
        model=served.name, messages=CHAT, temperature=0, extra_body=SCRIPTED | {"tools": TOOLS}
    ) as stream:
        [choice] = stream.get_final_completion().choices
    message, [call] = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content) == ("I should add.", "One moment.")
    assert (choice.finish_reason, call.function.arguments) == ("tool_calls", '{"a": 2, "b": 3}')


@pytest.mark.parametrize(
    ("options", "reason", "end"),
    [({"max_tokens": 5}, "length", 6), ({"tool_choice": "none"}, "stop", -1)],
)
def test_a_tool_call_that_is_cut_short_or_unwanted_stays_text(chat, options, reason, end):
    [choice] = chat(tools=TOOLS, temperature=0, extra=SCRIPTED, **options).choices
    assert (choice.finish_reason, choice.message.tool_calls) == (reason, None)
    assert choice.message.reasoning_content == "I should add."
    assert choice.message.content == "".join(SCRIPT[3:end]).lstrip()


@pytest.mark.parametrize(
    ("name", "neutral", "value"),
    [
        ("frequency_penalty", 0.0, 0.5),
        ("repetition_penalty", 1.0, 1.1),
        ("min_p", 0, 0.05),
        ("min_tokens", 0, 4),
        ("logit_bias", {}, {"5": 100}),
        ("response_format", {"type": "text"}, {"type": "json_object"}),
        ("tool_choice", "auto", "required"),
        ("reasoning_effort", None, "low"),
        ("structured_outputs", None, {"regex": "a+"}),
        ("temprature", None, 0.5),
    ],
)
def test_a_missing_feature_is_refused_by_name_unless_it_is_off(chat, name, neutral, value):
    assert chat(max_tokens=0, extra={name: neutral}).choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match=name) as raised:
        chat(extra={name: value})
    assert (raised.value.param, raised.value.type) == (name, "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": [5, 9999]}, "token id 9999 is outside"),
        ({"prompt": [5, "six"]}, "prompt: must be text, token ids"),
        ({"prompt": []}, "it is empty"),
        ({"prompt": "x" * 33 * MAX_MODEL_LEN}, "cannot fit --max-model-len"),
        (
            {"prompt": ["x", "x" * MAX_MODEL_LEN, "x" * 10**6]},
            "prompt 1: 8193 tokens leave no room",
        ),
        ({"top_p": 0}, "top_p 0.0 is not in"),
        ({"n": 0}, "n: Input should be greater"),
        ({"max_tokens": 2**40}, "must be an integer from 0"),
    ],
)
def test_a_bad_request_gets_its_cause(complete, stream, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(stream=stream, **options)


def test_an_image_is_refused(chat):
    with pytest.raises(openai.BadRequestError, match="message 0 has a part that is not text"):
        chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])


def test_the_tokenizer_routes_agree_with_transformers(served, tokenizer):
    text, post = "zwölf Schafe 🐑", served.http.post
    tokens = post("/tokenize", prompt=text)["tokens"]
    assert tokens == tokenizer.encode(text)
    assert post("/tokenize", prompt=text, add_special_tokens=False)["tokens"] == tokens[1:]
    assert post("/detokenize", tokens=tokens)["prompt"] == f"<s>{text}"
    [rollout] = served.expected(CHAT, max_new_tokens=0)
    assert post("/tokenize", messages=CHAT)["tokens"] == rollout.prompt_ids
    assert "-1 is outside" in served.http.refusal("/detokenize", tokens=[-1])["message"]
