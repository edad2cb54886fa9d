"""Request bodies. No field is dropped in silence: it is used, known to be harmless, or refused."""

import codecs
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self, TypeVar

from fastapi import Depends, Request
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import from_json

from sampler.frontend import limits
from sampler.gateway.errors import Refusal

NEUTRAL: dict[str, list[object]] = {
    "bad_words": [[]],
    "best_of": [1],
    "custom_params": [{}],
    "detokenize": [True],
    "frequency_penalty": [0],
    "image_data": [[]],
    "length_penalty": [1],
    "logit_bias": [{}],
    "min_new_tokens": [0],
    "min_p": [0],
    "min_tokens": [0],
    "parallel_tool_calls": [True],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "return_hidden_states": [False],
    "suffix": [""],
    "use_beam_search": [False],
}
"""Features that the sampler lacks, and the values besides null that leave them off."""
HARMLESS = {
    "cache_salt",
    "log_metrics",
    "metadata",
    "priority",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "spaces_between_special_tokens",
    "store",
    "user",
}
"""Fields that change no token."""

B = TypeVar("B", bound="Body")
Count = Annotated[int, Field(ge=0)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True, max_length=limits.MAX_PROMPTS)]
TokenLists = Annotated[list[TokenIds], Field(fail_fast=True, max_length=limits.MAX_PROMPTS)]


def one_of(description: str) -> WrapValidator:
    """For a union, whose own error would list each alternative's."""

    def validate(value: object, inner: Callable[[object], object]) -> object:
        try:
            return inner(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", protected_namespaces=(), defer_build=True)
    harmless: ClassVar[set[str]] = set()
    """Besides those of every request."""

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        limits.at_most("fields", len(fields), 256)
        return {name: value for name, value in fields.items() if value is not None}

    @model_validator(mode="after")
    def _refuse_other_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in HARMLESS | self.harmless or value in NEUTRAL.get(name, ()):
                continue
            allowed = f" or set it to {NEUTRAL[name][0]}" if name in NEUTRAL else ""
            raise Refusal(f"{name:.100} is not supported; leave it out{allowed}", param=name)
        return self


class Sampling(Body):
    """The settings that all dialects share, under each of their names. The first name wins."""

    harmless: ClassVar = {"max_tokens"}  # Left over only if another of its names has won.

    n: int = Field(default=1, ge=1, le=limits.MAX_SAMPLES)
    max_tokens: Count | None = Field(
        default=None,
        validation_alias=AliasChoices("max_completion_tokens", "max_new_tokens", "max_tokens"),
    )
    """None fills the context."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = Field(default=-1, validation_alias=AliasChoices("seed", "sampling_seed"))
    """-1 asks for a fresh one, as in vLLM."""
    stop: Annotated[Texts, BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []
    stop_token_ids: TokenIds = Field(default=[], max_length=limits.MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    keep_stop: bool = Field(
        default=False, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )


async def parse(request: Request, kind: type[B]) -> B:
    """An empty body counts as `{}`."""
    body = (await request.body()).removeprefix(codecs.BOM_UTF8)
    try:
        # This parser gives up at a nesting depth of 200.
        fields = from_json(body or b"{}", allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(f"the body is not valid JSON: {error}") from None
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise refusal_for(error.errors()[0]) from None


def body_of(kind: type[Body]) -> Any:
    """`parse`, as a handler's dependency."""

    async def body(request: Request) -> Body:
        return await parse(request, kind)

    return Depends(body)


def refusal_for(problem: Any) -> Refusal:
    """`problem` is one of pydantic's errors."""
    param = ".".join(map(str, problem["loc"])) or None
    message = problem["msg"].removeprefix("Value error, ")
    return Refusal(f"{param or 'the body'}: {message}", param=param)


def batch_of(prompt: str | list[Any]) -> list[Any]:
    """One prompt, or a list of them, as a list."""
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return [prompt] if is_one else list(prompt)
