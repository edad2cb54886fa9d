"""vLLM's token API and controls, with prime-rl's update from a folder."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from sampler.gateway import logprobs, routed_experts
from sampler.gateway.bodies import Body, Count, Sampling, TokenIds, body_of
from sampler.gateway.core import Call, Piece, Served
from sampler.gateway.errors import Refusal
from sampler.gateway.gate import PauseMode
from sampler.gateway.openai import usage
from sampler.gateway.responses import Json, event_stream, json_response
from sampler.gateway.text import id_as_text

router = APIRouter()
_OTHER_UPDATES = (
    "vLLM's NCCL and IPC updates exchange pickles, and are not served. Use /update_weights with "
    "weight_dir, /update_weights_from_distributed, or SamplerClient.sync_weights"
)


class SamplingParams(Sampling):
    harmless: ClassVar = Sampling.harmless | {"detokenize", "output_kind", "return_token_ids"}
    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    routed_experts_prompt_start: Count = 0


class GenerateRequest(Body):
    harmless: ClassVar = {"request_id"}
    model: str | None = None
    token_ids: TokenIds
    sampling_params: SamplingParams = Field(default_factory=SamplingParams)
    stream: bool = False
    return_token_ids: bool = False


class UpdateRequest(Body):
    weight_dir: str = ""
    update_info: object = None


@router.post("/inference/v1/generate")
async def generate(
    request: Annotated[GenerateRequest, body_of(GenerateRequest)], core: Served
) -> Response:
    params, form = request.sampling_params, core.settings.options.routed_experts
    call = Call(
        prompts=[request.token_ids],
        sampling=params,
        stream=request.stream,
        top_logprobs=params.logprobs or 0,
        prompt_logprobs=params.prompt_logprobs,
        routes_from=params.routed_experts_prompt_start if form else None,
        adapter=await core.adapter_named(request.model),
    )

    def choice(piece: Piece) -> Json:
        fields: Json = {"logprobs": None, "routed_experts": None}
        if params.logprobs is not None:
            fields["logprobs"] = logprobs.as_content(logprobs.of_new_tokens(piece), id_as_text)
        if (rollout := piece.rollout) and routed_experts.has_routes(rollout):
            fields["routed_experts"] = (
                routed_experts.as_npy(core, rollout)
                if form == "npy"
                else routed_experts.as_object(core, rollout, params.routed_experts_prompt_start)
            )
        reason = piece.finish_reason
        return {
            "index": piece.index,
            "token_ids": piece.token_ids,
            "finish_reason": reason,
        } | fields

    def body(pieces: list[Piece]) -> Json:
        fields: Json = {"request_id": call.name, "choices": list(map(choice, pieces))}
        if pieces[0].first and request.return_token_ids:
            fields["prompt_token_ids"] = request.token_ids
        if pieces[0].first and params.prompt_logprobs is not None:
            scored = logprobs.of_prompt(pieces[0])
            fields["prompt_logprobs"] = logprobs.as_ranks(scored, core.vocabulary.token_text)
        return fields

    async def chunks() -> AsyncGenerator[Json, None]:
        async with aclosing(core.pieces(call)) as pieces:
            async for piece in pieces:
                yield body([piece])

    if request.stream:
        return await event_stream(chunks())
    pieces = await core.generate(call)
    rollouts = [piece.rollout for piece in pieces if piece.rollout]
    return json_response(body(pieces) | {"usage": usage(rollouts)})


@router.post("/pause")
async def pause(
    core: Served, mode: PauseMode = "abort", wait_for_inflight_requests: bool = False
) -> Json:
    await core.pause("wait" if wait_for_inflight_requests else mode)
    return {"status": "paused"}


@router.post("/resume")
async def resume(core: Served) -> Json:
    await core.resume()
    return {"status": "resumed"}


@router.get("/is_paused")
async def is_paused(core: Served) -> Json:
    return {"is_paused": core.gate.paused}


@router.post("/sleep")
async def sleep(
    core: Served,
    level: Annotated[int, Query(ge=1, le=2)] = 1,
    mode: Literal["abort", "wait"] = "abort",
) -> Json:
    await core.client.sleep(deep=level == 2, mode=mode)
    return {"status": "ok"}


@router.post("/wake_up")
async def wake_up(core: Served, tags: Annotated[list[str] | None, Query()] = None) -> Json:
    await core.wake(tags or [])
    return {"status": "ok"}


@router.get("/is_sleeping")
async def is_sleeping(core: Served) -> Json:
    return {"is_sleeping": (await core.client.status()).state == "asleep"}


@router.post("/update_weights")
async def update_weights(
    request: Annotated[UpdateRequest, body_of(UpdateRequest)], core: Served
) -> Json:
    if not request.weight_dir:
        raise Refusal(f"weight_dir is missing. {_OTHER_UPDATES}", param="weight_dir")
    await core.updates.load(request.weight_dir)
    return {"status": "ok"}


@router.post("/collective_rpc")
@router.post("/init_broadcaster")
@router.post("/init_weight_transfer_engine")
@router.post("/start_weight_update")
@router.post("/finish_weight_update")
async def refuse_update(request: Request) -> None:
    raise Refusal(f"{request.scope['path']}: {_OTHER_UPDATES}")
