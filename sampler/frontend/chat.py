"""Chat messages to token ids: a whole chat, or what follows a turn that the model has drawn."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from sampler.errors import InvalidRequestError
from sampler.frontend.tokenizer import Tokenizer

Message = dict[str, Any]

# Plain letters, which no template escapes or trims.
_MARK, _NO_NAME = "qzTurnOfTheModelqz", "qzNamelessToolqz"
_QUESTION = {"role": "user", "content": "Hello"}
_SERVER_OPTIONS = {
    "conversation",
    "messages",
    "tokenize",
    "tokenizer_kwargs",
    "padding",
    "truncation",
    "max_length",
    "return_tensors",
    "return_dict",
    "return_assistant_tokens_mask",
}


class ChatMessage(NamedTuple):
    role: str
    content: str | None
    extra_json: str


class Chat(NamedTuple):
    messages: list[ChatMessage]
    options_json: str = ""

    @property
    def texts(self) -> list[str]:
        return [self.options_json, *(part for each in self.messages for part in each if part)]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._pretrained = tokenizer, tokenizer.pretrained
        added = self._pretrained.added_tokens_decoder
        self._markup: dict[int, str] = {token: entry.content for token, entry in added.items()}
        """The tokens that the tokenizer matches whole, with their text."""
        self._eos_token_ids = eos_token_ids & self._markup.keys()
        endings = [re.escape(self._markup[token]) for token in self._eos_token_ids]
        self._eos = re.compile("|".join(endings) or "(?!)")
        self._cached_closing = lru_cache(64)(self._closing)

    def encode(self, chat: Chat) -> list[int]:
        messages, options = self._parse(chat)
        with _refusing():
            # The template has written the special tokens itself.
            text = self._render(messages, options)
            return self._tokenizer.encode(text, add_special_tokens=False)

    def encode_suffix(self, chat: Chat, last_token: int) -> list[int]:
        """What the template writes between the body of an assistant's turn and the next turn.

        The messages are rendered after a stand-in for that turn, and only what follows a mark in
        the stand-in is kept. So it does not matter how the template rewrites earlier turns.
        """
        messages, options = self._parse(chat)
        with _refusing():
            errors = []
            for turn in _stand_ins(messages):
                try:
                    suffix, closing = self._render_after(turn, messages, options)
                    break
                except Exception as error:
                    errors.append(error)
            else:
                raise errors[0]
            _check_written(messages, suffix)
            return self._without_drawn_end(suffix, closing, last_token)

    def _render_after(
        self, turn: Message, messages: list[Message], options: dict[str, Any]
    ) -> tuple[str, str]:
        """What follows the body of `turn`: when `messages` come next, and when nothing does."""
        suffix = _after_mark(self._render([_QUESTION, turn, *messages], options))
        closing = self._cached_closing(json.dumps([turn, options]))
        if "tool_calls" not in turn:
            return suffix, closing
        eos = self._eos.search(closing)
        rest_of_calls = closing[: eos.start()] if eos else closing.rstrip()
        if not suffix.startswith(rest_of_calls):
            raise ValueError("it rewrites the end of a tool call; give text or token ids")
        return suffix[len(rest_of_calls) :], closing[len(rest_of_calls) :]

    def _closing(self, turn_and_options: str) -> str:
        turn, options = json.loads(turn_and_options)
        options |= {"add_generation_prompt": False, "continue_final_message": False}
        return _after_mark(self._render([_QUESTION, turn], options))

    def _without_drawn_end(self, suffix: str, closing: str, last_token: int) -> list[int]:
        """Encodes `suffix`, less the token that ends a turn if the model has drawn one itself."""
        encode = self._tokenizer.encode_continuation
        if last_token in self._eos_token_ids and (eos := self._eos.search(closing)):
            # It need not be the same token: gpt-oss draws <|return|>, and its template has <|end|>.
            ids = encode(suffix.removeprefix(closing[: eos.start()]))
            if ids and ids[0] in self._markup:
                return ids[1:]
        elif last_token in self._markup:
            # GLM's turns have no end of their own; it stops by drawing the next turn's header.
            ids = encode(suffix.lstrip())
            if ids[:1] == [last_token]:
                return ids[1:]
        return encode(suffix)

    def _render(self, messages: list[Message], options: dict[str, Any]) -> str:
        text: str = self._pretrained.apply_chat_template(messages, tokenize=False, **options)
        return text

    def _parse(self, chat: Chat) -> tuple[list[Message], dict[str, Any]]:
        if not (templates := self._pretrained.chat_template):
            raise InvalidRequestError("this model has no chat template; send text or token ids")
        if not chat.messages:
            raise InvalidRequestError("the chat has no messages")
        options = _json_object("chat_options", chat.options_json)
        if taken := sorted(options.keys() & _SERVER_OPTIONS):
            raise InvalidRequestError(f"chat_options cannot set {taken[0]!r}")
        # A template is a program, so a client may choose among the checkpoint's but bring none.
        names = list(templates) if isinstance(templates, dict) else []
        if options.get("chat_template") not in (None, *names):
            raise InvalidRequestError(f"chat_template must name one of the checkpoint's: {names}")
        if tools := options.get("tools"):
            with _refusing():
                source = self._pretrained.get_chat_template(options.get("chat_template"), tools)
            if "tools" not in source:
                raise InvalidRequestError("this model's chat template has no place for tools")
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        return [_message(message) for message in chat.messages], options


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template is a program, and may raise anything.
        raise InvalidRequestError(f"the chat template refused the messages: {error}") from None


def _stand_ins(messages: list[Message]) -> Iterator[Message]:
    """Turns of the assistant that `messages` could follow, in each form that templates expect.

    Many look up the call that a tool answers. Some take its arguments as a dict and some as JSON,
    and others write no calls at all.
    """
    replies = list(takewhile(lambda message: message["role"] == "tool", messages))
    for arguments in ({"mark": _MARK}, json.dumps({"mark": _MARK})) if replies else ():
        calls = [
            {
                "type": "function",
                "id": reply.get("tool_call_id", f"{index:09}"),
                "function": {"name": reply.get("name", _NO_NAME), "arguments": arguments},
            }
            for index, reply in enumerate(replies)
        ]
        yield {"role": "assistant", "content": "", "tool_calls": calls}
    yield {"role": "assistant", "content": _MARK}


def _check_written(messages: list[Message], suffix: str) -> None:
    """Templates skip roles that they do not know. A message's first word shows if this one has."""
    if _NO_NAME in suffix:
        raise ValueError("a tool's message needs the tool's 'name'")
    for message in messages:
        role, content = message["role"], message.get("content")
        word = re.search("[0-9A-Za-z]+", content) if isinstance(content, str) else None
        if word and role != "assistant" and word[0] not in suffix:
            raise ValueError(f"it leaves out a message from {role!r:.40}")


def _after_mark(text: str) -> str:
    _, mark, after = text.rpartition(_MARK)
    if not mark:
        raise ValueError("it leaves out the assistant's turn; give text or token ids")
    return after


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{name} must be a JSON object")
    return value


def _message(message: ChatMessage) -> Message:
    extra = _json_object("a message's extra_json", message.extra_json)
    content = {} if message.content is None else {"content": message.content}
    # Most templates would render a missing or misspelt "content" as an empty turn.
    if not (content or "content" in extra or "tool_calls" in extra):
        raise InvalidRequestError(f"a message from {message.role!r:.40} has no 'content'")
    return {**extra, "role": message.role, **content}
