"""OpenAI's chat messages to a template's, and a model's reply back to an OpenAI message."""

import json
import uuid
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import Field

from sampler.frontend import limits
from sampler.frontend.chat import Chat, ChatMessage
from sampler.gateway.bodies import Body
from sampler.gateway.core import Core
from sampler.gateway.errors import Refusal
from sampler.gateway.responses import Json

_Objects = Annotated[list[Json], Field(fail_fast=True, max_length=limits.MAX_CHAT_MESSAGES)]
_REASONING = "reasoning_content"
_TEXT_FIELDS = {"content": "content"} | dict.fromkeys(
    [_REASONING, "reasoning", "thinking"], _REASONING
)
"""From the names that response templates use to OpenAI's."""


class ChatPrompt(Body):
    """The fields of a request that decide how its chat is rendered."""

    messages: _Objects = Field(default_factory=list)
    tools: _Objects = Field(default_factory=list)
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None

    def chat(self, core: Core) -> Chat:
        template = str(core.vocabulary.tokenizer.pretrained.chat_template)
        if self.reasoning_effort and "reasoning_effort" not in template:
            message = "this model's chat template has no place for reasoning_effort"
            raise Refusal(message, param="reasoning_effort")
        names = "add_generation_prompt", "continue_final_message", "reasoning_effort"
        options = {name: value for name in names if (value := getattr(self, name)) is not None}
        options |= {"tools": self.tools} if self.tools else {}
        messages = [_message(index, each) for index, each in enumerate(self.messages)]
        return Chat(messages, json.dumps(self.chat_template_kwargs | options, ensure_ascii=False))


def _message(index: int, message: Json) -> ChatMessage:
    extra = {name: value for name, value in message.items() if value is not None}
    role, content = extra.pop("role", None), extra.pop("content", None)
    if not isinstance(role, str):
        raise Refusal(f"message {index} has no role", param="messages")
    if isinstance(content, list):
        content = "\n".join(_text_part(index, part) for part in content)
    if content is None and role == "assistant":  # A reply that had only tool calls or reasoning.
        content = ""
    if not isinstance(content, str):
        raise Refusal(f"message {index} needs text as its content", param="messages")
    if isinstance(calls := extra.pop("tool_calls", None), list) and calls:
        extra["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    elif calls:
        raise Refusal(f"the tool_calls of message {index} must be a list", param="messages")
    return ChatMessage(role, content, json.dumps(extra, ensure_ascii=False) if extra else "")


def _text_part(index: int, part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise Refusal(f"message {index} has a part that is not text", param="messages")


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI sends them as JSON text, and templates take a dict."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            with suppress(ValueError, RecursionError):
                return call | {"function": function | {"arguments": json.loads(text or "{}")}}
    return call


@cache
def response_template(core: Core) -> Json | None:
    """The tokenizer's own, or else the one that transformers has for the family."""
    from transformers.cli.serving.utils import get_response_template

    # Some releases take the config, and others the model that holds it.
    config: Any = SimpleNamespace(model_type=core.model_type)
    config.config = config
    return get_response_template(core.vocabulary.tokenizer.pretrained, config)


class Reply:
    """Splits a reply into content, reasoning and tool calls, piece by piece.

    If the reply stops making sense to the parser, as in a tool call that is cut short, all the
    rest is content.
    """

    def __init__(self, template: Json | None, prompt: str, tools: list[Json]) -> None:
        """Without a template, all is content. `prompt` may have opened the reasoning."""
        self._parser: Any = None
        if template:
            from transformers.utils.chat_parsing import ResponseParser

            with suppress(Exception):  # A reply that the client began may be malformed too.
                self._parser = ResponseParser(template, prompt, tools=[*tools])
        self.tool_calls = 0
        self._unsent = ""
        """The text since the last that went into a delta."""
        self._call_text = ""
        self._spaces: dict[str, str] = {}
        """For each field that has begun, the whitespace at its end, sent only if text follows."""

    def add(self, text: str, last: bool) -> Json:
        """Returns a delta. That of a whole reply is its message."""
        delta: Json = {}
        self._unsent += text
        if self._parser:
            try:
                # By the line, since a call that fails loses its events.
                for line in text.splitlines(keepends=True):
                    self._take(self._parser.feed(line), delta)
                if last:
                    self._take(self._parser.finalize()[1], delta)
            except Exception:  # A template chooses its own parsers, which may raise anything.
                self._parser = None
        if not self._parser and self._unsent:
            content = self._spaces.pop("content", "") + self._unsent
            delta["content"], self._unsent = delta.get("content", "") + content, ""
        return delta

    def _take(self, events: list[Json], delta: Json) -> None:
        for event in events:
            match event["type"], event["field"]:
                case "region_chunk", "tool_calls":
                    self._call_text += event["text"]
                case "region_chunk", field if field in _TEXT_FIELDS:
                    self._add_text(_TEXT_FIELDS[field], event["text"], delta)
                case "region_close", "tool_calls":
                    calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    described = [self._tool_call(call) for call in calls]
                    delta["tool_calls"] = delta.get("tool_calls", []) + described
                    self._mark_sent(self._call_text)
                    self._call_text = ""

    def _add_text(self, field: str, text: str, delta: Json) -> None:
        """Strips each field as a whole, as the parser does in its own final message."""
        self._mark_sent(text)
        text = self._spaces[field] + text if field in self._spaces else text.lstrip()
        if body := text.rstrip():
            delta[field] = delta.get(field, "") + body
        if text:
            self._spaces[field] = text[len(body) :]

    def _tool_call(self, call: Json) -> Json:
        function = call.get("function", call)
        name, arguments = function["name"], function.get("arguments", {})
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        self.tool_calls += 1
        return {
            "index": self.tool_calls - 1,
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": name, "arguments": text},
        }

    def _mark_sent(self, text: str) -> None:
        if text and text in self._unsent:
            self._unsent = self._unsent.partition(text)[2]
