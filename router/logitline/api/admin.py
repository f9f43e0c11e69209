"""Routes for an RL trainer: abort, pause, continue, flush and update weights."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from logitline.api.failures import ErrorDetail, error_reply
from logitline.api.wire import json_response, read_json
from logitline.core import Service
from logitline.dialects.call import new_weight_version
from logitline.dialects.sampling import Name, Strict
from logitline.errors import RequestError

_Text = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]*$")]


class AbortBody(Strict, kw_only=True):
    rid: Name = ""
    abort_all: bool = False


class UpdateBody(Strict, kw_only=True):
    model_path: _Text
    weight_version: _Text | int | None = None
    abort_all_requests: bool = False


class Outcome(Struct, omit_defaults=True):
    success: bool
    message: str
    weight_version: str | None = None
    error: ErrorDetail | None = None
    warning: str | None = None


async def abort(service: Service, request: web.Request) -> web.Response:
    body = await read_json(request, AbortBody, service.config.limits)
    if body.abort_all:
        service.fleet.abort_all()
    elif not body.rid:
        raise RequestError("Give `rid` or `abort_all`.", param="rid")
    elif not service.abort(body.rid):
        # It may just have finished, which is no fault of the caller's.
        return json_response(Outcome(False, "No open request has this rid."))
    return json_response(Outcome(True, "Aborted."))


async def pause(service: Service, request: web.Request) -> web.Response:
    await _refuse_fields(service, request)
    service.fleet.pause()
    return json_response(Outcome(True, "New requests are held."))


async def resume(service: Service, request: web.Request) -> web.Response:
    await _refuse_fields(service, request)
    service.fleet.resume()
    return json_response(Outcome(True, "Requests are served."))


async def flush(service: Service, _: web.Request) -> web.Response:
    try:
        warning = await service.fleet.flush()
    except RequestError as error:
        return _failure(error)
    return json_response(Outcome(True, "The prefix caches are flushed.", warning=warning))


async def update_weights(service: Service, request: web.Request) -> web.Response:
    try:
        body = await read_json(request, UpdateBody, service.config.limits)
        version = new_weight_version(body.weight_version)
        warning = await service.fleet.update_weights(body.model_path, version, body.abort_all_requests)
    except RequestError as error:
        return _failure(error)
    return json_response(Outcome(True, "The weights are updated.", version, warning=warning))


def _failure(error: RequestError) -> web.Response:
    return json_response(Outcome(False, error.message, error=error_reply(error).error), error.status)


async def _refuse_fields(service: Service, request: web.Request) -> None:
    if request.body_exists:
        await read_json(request, Strict, service.config.limits)
