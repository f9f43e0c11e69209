"""Errors in OpenAI's shape."""

import logging
import math
import traceback

import msgspec
from aiohttp import web
from msgspec import Struct

from logitline.errors import RequestError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

log = logging.getLogger(__name__)


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Struct, omit_defaults=True):
    error: ErrorDetail
    type: str | None = None  # which makes it Anthropic's shape


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    # An exception's message may quote a prompt, so only its type and place are logged.
    place = "".join(traceback.format_tb(error.__traceback__))
    log.error("a request failed with %s at\n%s", type(error).__name__, place)
    return RequestError("The server failed on this request.", status=500, code="internal")


def error_reply(error: RequestError) -> ErrorReply:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return ErrorReply(ErrorDetail(error.message, kind, error.param, error.code))


def error_response(error: RequestError, path: str) -> web.Response:
    reply = error_reply(error)
    if path.startswith("/v1/messages"):
        reply.type = "error"
    body = msgspec.json.encode(reply)
    response = web.Response(body=body, status=error.status, content_type="application/json")
    if error.retry_after is not None:
        response.headers["Retry-After"] = str(math.ceil(error.retry_after))
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def failure_response(request: web.Request, error: Exception) -> web.Response:
    if isinstance(error, web.HTTPError):
        route = f"{request.method} {request.rel_url.raw_path[:200]!a}"
        message = f"{error.reason}. GET /openapi.json lists the routes. This server has no {route}."
        response = error_response(RequestError(message, status=error.status), request.path)
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response
    if isinstance(error, web.HTTPException):  # a redirect
        raise error
    return error_response(as_request_error(error), request.path)
