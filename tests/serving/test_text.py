"""Text and chat prompts, decoded text, and stop strings."""

import random
from itertools import pairwise

import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models
from transformers import PreTrainedTokenizerFast

from sampler.api import Completion, TokenDelta
from sampler.frontend.stops import StopFinder
from sampler.frontend.tokenizer import Tokenizer
from tests.checks import assert_follows, refused
from tests.serving.tokenizer import BOS, byte_level_tokenizer


def test_text_and_chat_become_the_ids_that_transformers_gives(chatty):
    tokenizer, text = chatty.tokenizer, "seven goats, caf\xe9"
    chat = [{"role": "user", "content": text, "name": "-ann"}]
    [plain], [templated] = chatty.client.generate([text, chat], max_new_tokens=20)
    assert plain.prompt_ids == tokenizer(text).input_ids
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert templated.prompt_ids == expected and expected.count(BOS) == 1
    for rollout in (plain, templated):
        assert rollout.text == tokenizer.decode(rollout.token_ids, skip_special_tokens=True)


def test_ids_are_used_unchanged_over_two_turns(chatty):
    def encode(text):
        return chatty.tokenizer(text, add_special_tokens=False).input_ids

    letters = [token for letter in " the" for token in encode(letter)]
    assert letters != encode(" the")
    prompt = letters + encode("\N{EURO SIGN}")[:2]
    for _ in range(2):
        [[rollout]] = chatty.client.generate([prompt], max_new_tokens=5, seed=0, routes=True)
        assert rollout.prompt_ids == prompt
        assert_follows(rollout, chatty.model)
        prompt = prompt + rollout.token_ids + letters


def test_chats_that_cannot_be_rendered_are_refused(chatty):
    for message, cause in [
        ({"role": "narrator", "content": "x"}, "prompt 1: .*unknown role"),
        ({"role": "user", "text": "x"}, "prompt 1: .*no 'content'"),
    ]:
        with refused("INVALID_ARGUMENT", cause):
            chatty.client.generate(["fine", [message]])


def test_a_model_without_a_tokenizer_takes_and_gives_only_ids(wide):
    assert wide.client.generate([[4]], max_new_tokens=1)[0][0].text is None
    for prompts, stop in [(["hi"], ()), ([[{"role": "user", "content": "hi"}]], ()), ([[4]], "x")]:
        with refused("INVALID_ARGUMENT", "tokenizer"):
            wide.client.generate(prompts, stop=stop)


def spanning_stop(tokenizer, ids):
    """A string that starts in one token and ends inside the next, and the length it stops at."""
    for end in range(4, len(ids)):
        before, last = (tokenizer.decode([token]) for token in ids[end - 2 : end])
        stop = before + last[:-1]
        fresh = stop not in tokenizer.decode(ids[: end - 1])
        if len(last) > 1 and stop.isascii() and fresh:
            return stop, end
    raise AssertionError("No token suits")


def test_a_stop_string_ends_the_rollout_at_the_token_that_completes_it(chatty):
    settings = {"seed": 3, "ignore_eos": True, "routes": True}
    [[whole]] = chatty.client.generate(["sheep"], max_new_tokens=60, **settings)
    stop, end = spanning_stop(chatty.tokenizer, whole.token_ids)

    before = chatty.client.status().generated_tokens
    # Found at the limit, after a short overshoot, and while the rollout would run on for long.
    for limit in (end, end + 1, 8000):
        [[rollout]] = chatty.client.generate(
            ["sheep"], max_new_tokens=limit, stop=["never (seen", stop], **settings
        )
        assert (rollout.token_ids, rollout.finish_reason) == (whole.token_ids[:end], "stop")
        assert stop in rollout.text and not rollout.text.endswith(stop)
        assert_follows(rollout, chatty.model)
    assert chatty.client.status().generated_tokens - before < 8000


def byte_fallback_tokenizer():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["\u2581", "a", "b", "\u2581a", "ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [("a", "b")], byte_fallback=True))
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("build", [byte_level_tokenizer, byte_fallback_tokenizer])
def test_where_a_stop_string_is_found_does_not_depend_on_when_we_look(build):
    pretrained, rng = build(), random.Random(0)
    tokenizer = Tokenizer(pretrained)
    for _ in range(200):
        text = "b" + "".join(rng.choices("ab \n\u20ac\u8a9e\U0001f600", k=40))
        start = rng.randrange(1, 36)
        stop = text[start : start + rng.randint(1, 4)]
        ids = pretrained(text, add_special_tokens=False).input_ids
        expected = next(k for k in range(1, 200) if stop in pretrained.decode(ids[:k]))

        seam = rng.randrange(expected)
        finder = StopFinder(tokenizer, [stop], [ids[:seam]])
        cuts = sorted({seam, *rng.choices(range(seam, len(ids)), k=rng.randrange(6))})
        for start, seen in pairwise(cuts):
            delta = TokenDelta(0, 0, start - seam, ids[start:seen])
            assert finder.feed([delta]) == [delta] * (seen >= expected)
        trimmed = finder.trim(completion_of(ids[seam:]))
        assert (trimmed.token_ids.tolist(), trimmed.finish_reason) == (ids[seam:expected], "stop")


def completion_of(ids):
    arrays = dict.fromkeys(["token_ids", "logprobs", "versions"], np.array(ids))
    absent = dict.fromkeys(["support_sizes", "prompt_routes", "routes"])
    zeros = dict.fromkeys(["request_index", "sample_index", "cached_tokens"], 0)
    return Completion(finish_reason="length", **arrays, **absent, **zeros)


def test_tokens_that_a_lost_replica_drew_hide_no_stop_string():
    tokenizer = Tokenizer(byte_level_tokenizer())
    lost, redone = (tokenizer.encode(text) for text in ("x x x x x x x x", "x!x x x x x x x x"))
    end = next(k for k in range(1, 9) if "!" in tokenizer.decode([redone[:k]])[0])
    for fed in [], [TokenDelta(0, 0, 0, redone, attempt=1)]:
        finder = StopFinder(tokenizer, ["!"], [[]])
        assert finder.feed([TokenDelta(0, 0, 0, lost), *fed]) == fed
        assert finder.trim(completion_of(redone)).token_ids.tolist() == redone[:end]


def test_looking_for_stop_strings_decodes_each_token_a_fixed_number_of_times():
    class Counting(Tokenizer):
        decoded = 0

        def decode(self, sequences, **options):
            self.decoded += sum(map(len, sequences))
            return super().decode(sequences, **options)

    tokenizer = Counting(byte_level_tokenizer())
    finder = StopFinder(tokenizer, ["absent"], [[]])
    ids = np.random.default_rng(0).integers(4, 320, 5000).tolist()
    assert not finder.feed([TokenDelta(0, 0, at, ids[at : at + 10]) for at in range(0, 5000, 10)])
    assert finder.trim(completion_of(ids)).finish_reason == "length"
    assert 5000 < tokenizer.decoded <= 5000 * 10
