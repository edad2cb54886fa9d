"""The checkpoint's tokenizer. Only its batch calls are used, because they release the GIL."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sampler.errors import InvalidRequestError, StartupError

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class ChatMessage(NamedTuple):
    role: str
    content: str | None
    extra_json: str


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        # A tokenizer saved after training may remember these, and would cut prompts silently.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = pretrained.eos_token_id
        tail_bytes = (self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(0x80, 0xC0))
        self.tail_byte_ids = frozenset(token for token in tail_bytes if token is not None)
        """Byte-fallback tokens that continue a character."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def encode_chat(self, chat: Sequence[ChatMessage]) -> list[int]:
        if not self._pretrained.chat_template:
            raise InvalidRequestError("this model has no chat template; send text or token ids")
        if not chat:
            raise InvalidRequestError("the chat has no messages")
        messages = [_message(message) for message in chat]
        try:
            text = self._pretrained.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            # The template has written the special tokens itself.
            return self.encode(text, add_special_tokens=False)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from None

    def decode(self, sequences: Sequence[list[int]], *, special_tokens: bool = False) -> list[str]:
        texts: list[str] = self._backend.decode_batch(sequences, not special_tokens)
        return texts


def load_tokenizer(folder: Path) -> Tokenizer | None:
    if not any((folder / name).exists() for name in _FILES):
        return None
    from transformers import AutoTokenizer

    try:
        return Tokenizer(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from None


def _message(message: ChatMessage) -> dict[str, Any]:
    try:
        extra = json.loads(message.extra_json or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"a message's extra_json is not JSON: {error}") from None
    if not isinstance(extra, dict):
        raise InvalidRequestError("a message's extra_json must be a JSON object")
    content = {} if message.content is None else {"content": message.content}
    # Most templates would render a missing or misspelt "content" as an empty turn.
    if not (content or "content" in extra or "tool_calls" in extra):
        raise InvalidRequestError(f"a message from {message.role!r:.40} has no 'content'")
    return {**extra, "role": message.role, **content}
