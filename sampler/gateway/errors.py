"""An HTTP status for each kind of error, and the error's body in OpenAI's shape."""

import logging
from typing import Any

from grpc import StatusCode
from starlette.exceptions import HTTPException

from sampler.serving.handlers import explain
from sampler_protos.errors import shorten

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.CANCELLED: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
"""Any other code is a 500."""
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

log = logging.getLogger(__name__)


class Refusal(HTTPException):
    def __init__(self, message: str, *, param: str | None = None, status: int = 400) -> None:
        """`param` is the request's field that is at fault."""
        super().__init__(status, shorten(message))
        self.param = param and shorten(param)


def error_body(error: Exception) -> tuple[int, dict[str, Any]]:
    """Also logs the error."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        code, message = explain(error)
        status = _STATUSES.get(code, 500)
    log.warning("A request failed with %d: %r", status, message)
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    param = error.param if isinstance(error, Refusal) else None
    return status, {"error": {"message": message, "type": kind, "param": param, "code": status}}
