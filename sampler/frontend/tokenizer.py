"""The checkpoint's tokenizer. Only its batch calls are used, because they release the GIL."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from sampler.errors import StartupError

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        self._backend = pretrained.backend_tokenizer
        # A tokenizer saved after training may remember these, and would cut prompts silently.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = pretrained.eos_token_id
        tail_bytes = (self._backend.token_to_id(f"<0x{byte:02X}>") for byte in range(0x80, 0xC0))
        self.tail_byte_ids = frozenset(token for token in tail_bytes if token is not None)
        """Byte-fallback tokens that continue a character."""

    @cached_property
    def newline(self) -> list[int]:
        return self.encode("\n", add_special_tokens=False)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """Text that follows other tokens: without the space that SentencePiece would put first."""
        ids = self.encode("\n" + text, add_special_tokens=False)
        if ids[: len(self.newline)] == self.newline:
            return ids[len(self.newline) :]
        return self.encode(text, add_special_tokens=False)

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
