"""vLLM's and SGLang's routes that load a LoRA adapter from a folder, and unload it."""

from typing import Annotated, ClassVar

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import Field

from sampler.gateway.bodies import Body, body_of
from sampler.gateway.core import Core, Served
from sampler.gateway.errors import Refusal
from sampler.gateway.responses import SUCCESS, Json

router = APIRouter()


class UnloadRequest(Body):
    harmless: ClassVar = {"lora_int_id"}
    lora_name: str = Field(min_length=1)


class LoadRequest(Body):
    # Every adapter stays on the GPU, and a load replaces the one of its name.
    harmless: ClassVar = {"pinned", "load_inplace", "upsert"}
    lora_name: str = Field(min_length=1)
    lora_path: str = Field(min_length=1)


Load = Annotated[LoadRequest, body_of(LoadRequest)]
Unload = Annotated[UnloadRequest, body_of(UnloadRequest)]


@router.post("/v1/load_lora_adapter")
async def vllm_load(request: Load, core: Served) -> PlainTextResponse:
    await _load(request, core)
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' added successfully.")


@router.post("/v1/unload_lora_adapter")
async def vllm_unload(request: Unload, core: Served) -> PlainTextResponse:
    await _unload(request, core)
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' removed successfully.")


@router.post("/load_lora_adapter")
async def sglang_load(request: Load, core: Served) -> Json:
    await _load(request, core)
    return SUCCESS


@router.post("/unload_lora_adapter")
async def sglang_unload(request: Unload, core: Served) -> Json:
    await _unload(request, core)
    return SUCCESS


async def _load(request: LoadRequest, core: Core) -> None:
    if request.lora_name == core.model:
        raise Refusal("lora_name is the name of the base model", param="lora_name")
    await core.updates.load_adapter(request.lora_name, request.lora_path)


async def _unload(request: UnloadRequest, core: Core) -> None:
    core.updates.check_may_change()
    await core.require_adapters([request.lora_name], "lora_name")
    await core.gate.finish_adapter(request.lora_name)
    await core.client.drop_adapter(request.lora_name)
