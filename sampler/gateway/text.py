"""Text to tokens and back. The gateway does both itself, to keep them off the engine's process."""

from functools import cache
from pathlib import Path

from sampler.api import EngineInfo
from sampler.errors import InvalidRequestError
from sampler.frontend import limits
from sampler.frontend.chat import Chat, ChatTemplate
from sampler.frontend.tokenizer import Tokenizer, load_tokenizer
from sampler.gateway.bodies import Sampling

_INCOMPLETE = "\ufffd"


class Vocabulary:
    """Without a tokenizer, generated text is empty and all that needs one is refused."""

    def __init__(self, info: EngineInfo) -> None:
        self._info = info
        self._tokenizer = tokenizer = load_tokenizer(Path(info.folder))
        eos = tokenizer.eos_token_id if tokenizer else None
        self.eos_token_ids = info.eos_token_ids.union([] if eos is None else [eos])
        self._template = ChatTemplate(tokenizer, self.eos_token_ids) if tokenizer else None
        self.token_text = cache(self._token_text)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError("this model has no tokenizer, so it takes only token ids")
        return self._tokenizer

    def encode(self, prompt: str | Chat, add_special_tokens: bool = True) -> list[int]:
        """A chat's template writes its special tokens itself."""
        tokenizer, texts = self.tokenizer, [prompt] if isinstance(prompt, str) else prompt.texts
        limits.check_prompt_size(
            sum(len(text.encode()) for text in texts), self._info.max_model_len
        )
        if isinstance(prompt, str):
            return tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        assert self._template
        return self._template.encode(prompt)

    def decode(self, token_ids: list[int], special_tokens: bool = True) -> str:
        size = self._info.vocab_size
        limits.at_most("tokens", len(token_ids), limits.max_prompt_bytes(self._info.max_model_len))
        for token in min(token_ids, default=0), max(token_ids, default=0):
            limits.require(
                0 <= token < size, f"token id {token} is outside the vocabulary of {size}"
            )
        return self.tokenizer.decode([token_ids], special_tokens=special_tokens)[0]

    def decode_continuation(self, token_ids: list[int], special_tokens: bool = True) -> str:
        """Tokens that follow others, whose leading space SentencePiece would drop."""
        if self._tokenizer is None:
            return ""
        newline = self._tokenizer.newline
        before, text = self._tokenizer.decode(
            [newline, newline + token_ids], special_tokens=special_tokens
        )
        return text[len(before) :]

    def _token_text(self, token: int) -> str:
        return self.decode_continuation([token]) if self._tokenizer else id_as_text(token)


def id_as_text(token: int) -> str:
    return f"token_id:{token}"


class TextStream:
    """One sample's text, piece by piece. It holds back what may become a stop string."""

    def __init__(self, vocabulary: Vocabulary, sampling: Sampling) -> None:
        self._vocabulary, self._sampling = vocabulary, sampling
        self._stops = [] if sampling.keep_stop else sampling.stop
        self._undecoded: list[int] = []
        self._held = ""

    def add(self, token_ids: list[int]) -> str:
        """The tokens must complete no stop string, as the server promises of its deltas."""
        self._undecoded += token_ids
        if (new := self._decode()).endswith(_INCOMPLETE):
            return ""
        text, self._undecoded = self._held + new, []
        end = max(len(text) - max((len(stop) - 1 for stop in self._stops), default=0), 0)
        self._held = text[end:]
        return text[:end]

    def finish(self, token_ids: list[int], ends_in_stop_token: bool) -> str:
        self._undecoded += token_ids
        if ends_in_stop_token and not self._sampling.keep_stop:
            del self._undecoded[-1:]
        text = self._held + self._decode()
        return text[: min((text.find(stop) for stop in self._stops if stop in text), default=None)]

    def _decode(self) -> str:
        special_tokens = not self._sampling.skip_special_tokens
        return self._vocabulary.decode_continuation(self._undecoded, special_tokens)
