"""JSON and server-sent events."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from sampler.gateway.errors import error_body

Json = dict[str, Any]
SUCCESS: Json = {"success": True, "message": "Done"}
"""What SGLang's controls answer."""


def json_response(content: object, status: int = 200) -> Response:
    """Skips FastAPI's encoder, which walks every token in Python."""
    return Response(to_json(content), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    status, body = error_body(error)
    return json_response(body, status)


async def event_stream(chunks: AsyncGenerator[Json, None]) -> Response:
    """Waits for the first chunk, so that a refusal still gets its own HTTP status."""
    first = await anext(chunks)

    async def events() -> AsyncIterator[bytes]:
        async with aclosing(chunks):
            yield _event(first)
            try:
                async for chunk in chunks:
                    yield _event(chunk)
            except Exception as error:
                yield _event(error_body(error)[1])
        yield b"data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


def _event(content: Json) -> bytes:
    return b"data: %b\n\n" % to_json(content)
