"""SGLang's weight updates: from a folder, or over a torch process group."""

from typing import Annotated, ClassVar, Literal, Self

from fastapi import APIRouter, Request
from pydantic import BeforeValidator, Field, model_validator

from sampler.gateway.bodies import Body, Count, body_of, parse
from sampler.gateway.core import Served
from sampler.gateway.errors import Refusal
from sampler.gateway.responses import SUCCESS, Json
from sampler.serving.access import join_address

router = APIRouter()
_Label = Annotated[str, Field(max_length=256, coerce_numbers_to_str=True)]
_Dtype = Annotated[
    Literal["bfloat16", "float16", "float32"],
    BeforeValidator(lambda name: str(name).removeprefix("torch.")),
]


class _Update(Body):
    harmless: ClassVar = {"flush_cache", "torch_empty_cache"}
    weight_version: _Label | None = None
    abort_all_requests: bool = False


class DiskRequest(_Update):
    model_path: str
    load_format: Literal["auto", "safetensors"] = "auto"


class BroadcastRequest(_Update):
    names: list[str] = Field(min_length=1, fail_fast=True)
    dtypes: list[_Dtype] = Field(fail_fast=True)
    shapes: list[Annotated[list[Count], Field(max_length=8, fail_fast=True)]] = Field(
        fail_fast=True
    )
    group_name: str = "weight_update_group"
    selector: Literal["all", "target"] = "all"

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise ValueError("names, dtypes and shapes must be equally long")
        return self


class GroupRequest(Body):
    group_name: str = Field(default="weight_update_group", min_length=1, max_length=256)


class JoinRequest(GroupRequest):
    master_address: str = Field(pattern=r"^[\w.:\[\]-]+$", max_length=256)
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(ge=1)
    world_size: int = Field(le=2**20)
    backend: Literal["nccl", "gloo"] = "nccl"

    @model_validator(mode="after")
    def _rank_exists(self) -> Self:
        if self.rank_offset >= self.world_size:
            raise ValueError("rank_offset must be less than world_size")
        return self


class VersionRequest(Body):
    new_version: _Label
    abort_all_requests: bool = True


@router.post("/update_weights_from_disk")
async def from_disk(request: Annotated[DiskRequest, body_of(DiskRequest)], core: Served) -> Json:
    if request.abort_all_requests:
        await core.gate.abort()
    await core.updates.load(request.model_path, request.weight_version)
    return SUCCESS


@router.post("/init_weights_update_group")
async def join(request: Annotated[JoinRequest, body_of(JoinRequest)], core: Served) -> Json:
    address = join_address(request.master_address, request.master_port)
    rank, size = request.rank_offset, request.world_size
    await core.updates.join(request.group_name, address, rank, size, request.backend)
    return SUCCESS


@router.post("/destroy_weights_update_group")
async def leave(request: Annotated[GroupRequest, body_of(GroupRequest)], core: Served) -> Json:
    await core.updates.leave(request.group_name)
    return SUCCESS


@router.post("/update_weights_from_distributed")
async def from_group(raw: Request, core: Served) -> Json:
    try:
        request = await parse(raw, BroadcastRequest)
    except Refusal as refusal:  # The trainer is broadcasting by now, and must not wait for ever.
        core.updates.abandon(refusal.detail)
        raise
    if request.abort_all_requests:
        await core.gate.abort()
    tensors = list(zip(request.names, request.dtypes, request.shapes, strict=True))
    await core.updates.receive(request.group_name, tensors, request.weight_version)
    return SUCCESS


@router.post("/begin_weight_update")
async def begin(core: Served) -> Json:
    core.updates.begin()
    return SUCCESS


@router.post("/end_weight_update")
async def end(core: Served) -> Json:
    await core.updates.finish()
    return SUCCESS


@router.post("/update_weight_version")
async def relabel(
    request: Annotated[VersionRequest, body_of(VersionRequest)], core: Served
) -> Json:
    if request.abort_all_requests:
        await core.gate.abort()
    core.updates.relabel((await core.client.status()).weight_version, request.new_version)
    return SUCCESS | {"new_version": request.new_version}


@router.get("/get_weight_version")
@router.get("/get_model_info")
@router.get("/model_info")
async def model_info(core: Served) -> Json:
    label = core.updates.label_of((await core.client.status()).weight_version)
    return {"model_path": core.model, "is_generation": True, "weight_version": label}


@router.post("/update_weights_from_tensor")
@router.post("/update_weights_from_ipc")
async def refuse_update(request: Request) -> None:
    raise Refusal(
        f"{request.scope['path']} takes pickles, and is not served. Use "
        "/update_weights_from_distributed, /update_weights_from_disk or SamplerClient.sync_weights"
    )
