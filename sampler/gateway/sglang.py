"""SGLang's `/generate`, and the controls that go with it."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from sampler.frontend.limits import MAX_PROMPTS
from sampler.gateway import logprobs, routed_experts
from sampler.gateway.bodies import (
    Body,
    Count,
    Sampling,
    Texts,
    TokenIds,
    TokenLists,
    batch_of,
    body_of,
    one_of,
)
from sampler.gateway.core import Call, Core, Piece, Served, new_name
from sampler.gateway.errors import Refusal
from sampler.gateway.responses import SUCCESS, Json, event_stream, json_response

router = APIRouter()
_Adapters = Annotated[list[str | None], Field(fail_fast=True, max_length=MAX_PROMPTS)]


class GenerateRequest(Body):
    text: Annotated[str | Texts | None, one_of("text, or a list of texts")] = None
    input_ids: Annotated[TokenIds | TokenLists | None, one_of("token ids, or lists of them")] = None
    sampling_params: Sampling = Field(default_factory=Sampling)
    rid: str = Field(default="", max_length=256)
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = Field(default=-1, ge=-1)
    top_logprobs_num: Count = 0
    return_text_in_logprobs: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: Count = 0
    lora_path: Annotated[
        str | _Adapters | None,
        one_of("an adapter's name, or a list with a name or null per prompt"),
    ] = None


class AbortRequest(Body):
    rid: str = ""
    abort_all: bool = False


class PauseRequest(Body):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class MemoryRequest(Body):
    tags: Texts = Field(default_factory=list)


class WorkerRequest(Body):
    url: str
    worker_type: Literal["regular"] = "regular"


@dataclass
class _Output:
    """One sample so far. Each event of a stream repeats all of it."""

    text: str = ""
    tokens: list[logprobs.Scored] = field(default_factory=list)


@router.post("/generate")
async def generate(
    request: Annotated[GenerateRequest, body_of(GenerateRequest)], core: Served
) -> Response:
    prompt = request.input_ids if request.text is None else request.text
    if prompt is None or (request.text is not None and request.input_ids is not None):
        raise Refusal("give either text or input_ids", param="input_ids")
    if (params := request.sampling_params).max_tokens is None:
        params.max_tokens = 128
    k = request.top_logprobs_num if request.return_logprob else 0
    if (named := request.lora_path) is not None:
        names = [named] if isinstance(named, str) else [n for n in named if n is not None]
        await core.require_adapters(names, "lora_path")
    call = Call(
        prompts=await core.encode(prompts := batch_of(prompt)),
        sampling=params,
        name=request.rid or new_name(),
        stream=request.stream,
        top_logprobs=k,
        prompt_logprobs=k if request.return_logprob and request.logprob_start_len >= 0 else None,
        routes_from=request.routed_experts_start_len if request.return_routed_experts else None,
        adapter=named,
    )
    if request.logprob_start_len > min(map(len, call.prompts)):
        raise Refusal("logprob_start_len is beyond the prompt", param="logprob_start_len")
    is_batch, outputs = params.n > 1 or prompts == prompt, defaultdict[int, _Output](_Output)

    def result(piece: Piece) -> Json:
        output = outputs[piece.index]
        output.text += piece.text
        output.tokens += logprobs.of_new_tokens(piece)
        meta_info = {
            "id": call.name,
            "finish_reason": None,
            "prompt_tokens": len(piece.prompt_ids),
            "completion_tokens": len(output.tokens),
            **(_logprob_fields(core, request, piece, output) if request.return_logprob else {}),
            **(_final_fields(core, request, piece) if piece.rollout else {}),
        }
        ids, index = (
            [each.token for each in output.tokens],
            {"index": piece.index} if is_batch else {},
        )
        return {"text": output.text, "output_ids": ids, "meta_info": meta_info, **index}

    async def chunks() -> AsyncGenerator[Json, None]:
        async with aclosing(core.pieces(call)) as pieces:
            async for piece in pieces:
                yield result(piece)

    if request.stream:
        return await event_stream(chunks())
    results = [result(piece) for piece in await core.generate(call)]
    return json_response(results if is_batch else results[0])


def _logprob_fields(core: Core, request: GenerateRequest, piece: Piece, output: _Output) -> Json:
    def triple(token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        text = core.vocabulary.token_text(token) if request.return_text_in_logprobs else None
        return logprob, token, text

    prompt = logprobs.of_prompt(piece)[request.logprob_start_len :] if piece.prompt_score else []
    # As in SGLang, the first of the prompt's entries has no logprob, wherever they start.
    prompt[:1] = [logprobs.Scored(each.token, None, []) for each in prompt[:1]]
    fields: Json = {}
    for side, tokens in ("input", prompt), ("output", output.tokens):
        fields[f"{side}_token_logprobs"] = [triple(token, logprob) for token, logprob, _ in tokens]
        if request.top_logprobs_num:
            tops = [[triple(*other) for other in each.top] or None for each in tokens]
            fields[f"{side}_top_logprobs"] = tops
    return fields


def _final_fields(core: Core, request: GenerateRequest, piece: Piece) -> Json:
    rollout, params = piece.rollout, request.sampling_params
    assert rollout
    reason: Json = {"type": rollout.finish_reason}
    if rollout.finish_reason == "length":
        reason["length"] = len(rollout.token_ids)
    elif rollout.finish_reason == "abort":
        reason["message"] = "Aborted"
    elif core.ends_in_stop_token(rollout, params):
        reason["matched"] = rollout.token_ids[-1]
    else:
        text = core.vocabulary.decode_continuation(rollout.token_ids)
        reason["matched"] = next((stop for stop in params.stop if stop in text), None)
    fields: Json = {"finish_reason": reason, "cached_tokens": rollout.cached_tokens}
    if rollout.token_ids:
        label_of = str if rollout.adapter else core.updates.label_of
        fields["weight_version"] = label_of(int(rollout.versions[-1]))
    if routed_experts.has_routes(rollout):
        fields["routed_experts"] = routed_experts.as_int32(core, rollout)
        fields["routed_experts_start_len"] = request.routed_experts_start_len
    return fields


@router.post("/abort_request")
async def abort(request: Annotated[AbortRequest, body_of(AbortRequest)], core: Served) -> Json:
    if not (request.rid or request.abort_all):
        raise Refusal("give rid or abort_all", param="rid")
    await core.gate.abort(None if request.abort_all else request.rid)
    return SUCCESS


@router.post("/pause_generation")
async def pause(request: Annotated[PauseRequest, body_of(PauseRequest)], core: Served) -> Json:
    await core.pause("abort" if request.mode == "abort" else "keep")
    return SUCCESS


@router.post("/continue_generation")
async def resume(core: Served) -> Json:
    await core.resume()
    return SUCCESS


@router.api_route("/flush_cache", methods=["GET", "POST"])
@router.post("/reset_prefix_cache")
async def flush_cache() -> Json:
    """Clients call these around an update, to keep KV of the old weights from being reused."""
    return SUCCESS | {"message": "Nothing to do: every weight update empties the prefix cache"}


@router.post("/release_memory_occupation")
async def release(request: Annotated[MemoryRequest, body_of(MemoryRequest)], core: Served) -> Json:
    await core.client.sleep()
    return SUCCESS


@router.post("/resume_memory_occupation")
async def occupy(request: Annotated[MemoryRequest, body_of(MemoryRequest)], core: Served) -> Json:
    await core.wake(request.tags)
    return SUCCESS


@router.get("/v1/loads")
async def loads(core: Served) -> Json:
    """Of HTTP requests alone, since clients abort until this is zero."""
    tickets = core.gate.open_requests
    waiting = sum(ticket.idle.is_set() for ticket in tickets)
    return {"loads": [{"num_running_reqs": len(tickets) - waiting, "num_waiting_reqs": waiting}]}


@router.get("/workers")
async def workers(request: Request) -> Json:
    """In place of SGLang's router, the gateway lists itself as the only worker."""
    url = str(request.base_url).rstrip("/")
    return {"workers": [{"id": "0", "url": url, "worker_type": "regular"}], "total": 1}


@router.post("/workers")
async def add_worker(
    worker: Annotated[WorkerRequest, body_of(WorkerRequest)], request: Request
) -> Json:
    if worker.url.rstrip("/") != (own := str(request.base_url).rstrip("/")):
        message = f"the only worker is {own}, and no other can be added; use --replicas for more"
        raise Refusal(message, param="url")
    return SUCCESS
