"""The reply of an admin route."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from msgspec import Struct

from logitline.api.failures import ErrorDetail, error_reply
from logitline.api.wire import json_response
from logitline.core import Service
from logitline.errors import RequestError


class Outcome(Struct, omit_defaults=True):
    success: bool
    message: str
    weight_version: str | None = None
    error: ErrorDetail | None = None
    warning: str | None = None
    status: str | None = None  # on vLLM's routes
    loaded_adapters: dict[str, str] | None = None  # the path of each name


Action = Callable[[Service, web.Request], Awaitable[Outcome]]


async def report(action: Action, service: Service, request: web.Request) -> web.Response:
    """Clients of SGLang read `success` in a failure too."""
    try:
        return json_response(await action(service, request))
    except RequestError as error:
        return json_response(Outcome(False, error.message, error=error_reply(error).error), error.status)
