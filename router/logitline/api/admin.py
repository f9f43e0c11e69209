"""Routes that end, hold and release requests, and empty the caches: SGLang's and vLLM's."""

import asyncio
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from logitline.api.outcome import Outcome
from logitline.api.wire import read_json, read_optional
from logitline.config.schema import PauseName
from logitline.core import Service
from logitline.dialects import administration
from logitline.dialects.administration import AnyPauseName, PauseBody, ResumeBody
from logitline.dialects.bodies.decoding import decode_query
from logitline.dialects.bodies.strict import Name, Strict
from logitline.errors import RequestError

_Id = Annotated[str, Meta(min_length=1, max_length=1024)]
_PAUSED: dict[PauseName, str] = {
    "hold": "New requests are held.",
    "wait": "New requests are held, and the others have ended.",
    "abort": "New requests are held, and the others are aborted.",
    "keep": "All requests are held.",
}


class AbortBody(Strict, kw_only=True):
    rid: Name = ""
    abort_all: bool = False


class AbortListBody(Strict, kw_only=True):
    request_ids: _Id | Annotated[tuple[_Id, ...], Meta(max_length=8192)] = ()


class PauseQuery(Strict, kw_only=True):
    mode: AnyPauseName | None = None
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False  # an older way to say `wait`


class ResetQuery(Strict, kw_only=True):
    """Neither changes anything: a running request's cache is what it would compute again."""

    reset_running_requests: bool = False
    reset_external: bool = False


async def abort(service: Service, request: web.Request) -> Outcome:
    body = await read_json(request, AbortBody, service.config.limits)
    if body.abort_all:
        service.fleet.abort_all()
    elif not body.rid:
        raise RequestError("Give `rid` or `abort_all`.", param="rid")
    elif not service.abort(body.rid):
        # It may just have finished, which is no fault of the caller's.
        return Outcome(False, "No open request has this rid.")
    return Outcome(True, "Aborted.")


async def abort_list(service: Service, request: web.Request) -> Outcome:
    names = (await read_json(request, AbortListBody, service.config.limits)).request_ids
    if not names:
        service.fleet.abort_all()
    for name in [names] if isinstance(names, str) else names:
        service.abort(name)
        await asyncio.sleep(0)  # each is a search through all open requests
    return Outcome(True, "Aborted.", status="aborted")


async def pause_generation(service: Service, request: web.Request) -> Outcome:
    body = await read_optional(request, PauseBody, service.config.limits)
    return Outcome(True, _PAUSED[await administration.pause(service, body.mode, "hold")])


async def pause(service: Service, request: web.Request) -> Outcome:
    query = decode_query(request.query, PauseQuery)
    # vLLM reads no body here. But one that says `keep` must not lead to an abort.
    named = (await read_optional(request, PauseBody, service.config.limits)).mode
    older: AnyPauseName | None = "wait" if query.wait_for_inflight_requests else None
    mode = await administration.pause(service, query.mode or named or older, "abort")
    warning = await service.fleet.flush() if query.clear_cache else None
    return Outcome(True, _PAUSED[mode], warning=warning, status="paused")


async def resume(service: Service, request: web.Request) -> Outcome:
    await read_optional(request, ResumeBody, service.config.limits)
    await administration.resume(service)
    return Outcome(True, "Requests are served.", status="resumed")


async def flush(service: Service, _: web.Request) -> Outcome:
    return Outcome(True, "The prefix caches are flushed.", warning=await service.fleet.flush())


async def reset_prefix_cache(service: Service, request: web.Request) -> Outcome:
    decode_query(request.query, ResetQuery)
    return await flush(service, request)
