"""The dialects as one ASGI application, behind the guard."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from sampler.frontend.limits import max_prompt_bytes
from sampler.gateway import adapters, openai, sglang, sglang_updates, status, vllm
from sampler.gateway.bodies import refusal_for
from sampler.gateway.core import Core
from sampler.gateway.guard import Guard
from sampler.gateway.responses import error_response
from sampler.serving.handlers import STATUS_CODES
from sampler_protos.errors import SamplerError

_MAX_BODY_BYTES = 16 * 2**20


def create_app(core: Core) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    app.state.core = core
    for module in status, openai, vllm, sglang, sglang_updates, adapters:
        app.include_router(module.router)
    for kind in HTTPException, RequestValidationError, SamplerError, *STATUS_CODES, Exception:
        app.add_exception_handler(kind, _refuse)
    max_bytes = max(_MAX_BODY_BYTES, max_prompt_bytes(core.info.max_model_len))
    return Guard(app, core.settings.access, max_bytes, status.count_request)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = refusal_for(error.errors()[0])
    elif type(error) is HTTPException:  # From the router.
        error.detail = f"{error.detail}: {request.method} {request.scope['path']:.200}"
    return error_response(error)
