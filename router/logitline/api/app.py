"""Put the routes behind their keys, and turn every failure into a JSON error."""

import hmac
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from logitline.api.failures import failure_response
from logitline.api.openapi import openapi
from logitline.api.origins import refuse_other_sites, refuse_pages
from logitline.api.routes import ROUTES, Access
from logitline.config import Config
from logitline.core import Service
from logitline.errors import RequestError
from logitline.web import page_routes


def create_app(service: Service) -> web.Application:
    keyed: dict[web.AbstractRoute, Access] = {}
    app = web.Application(middlewares=[_gate(service, keyed)])
    for route in ROUTES:
        for method in route.methods:
            added = app.router.add_route(method, route.path, partial(route.handler, service))
            if route.access != "open":
                keyed[added] = route.access
    app.router.add_get("/openapi.json", openapi)
    app.add_routes(page_routes())
    return app


def create_runner(service: Service, **options: Any) -> web.AppRunner:
    """A client's hang-up cancels its handler, and so frees its slots. Nothing that it sends is logged."""
    logger = logging.getLogger("logitline.http")
    logger.addFilter(_is_our_fault)
    return web.AppRunner(
        create_app(service),
        handler_cancellation=True,
        access_log=None,
        logger=logger,
        auto_decompress=False,
        **options,
    )


def _is_our_fault(record: logging.LogRecord) -> bool:
    # aiohttp's report of a malformed request quotes the offending line, which may hold a key.
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError)
    )


def _gate(service: Service, keyed: Mapping[web.AbstractRoute, Access]) -> Middleware:
    """Pages are refused by path, which covers the methods that a route does not have. Keys go by route."""
    access_of = {route.path: route.access for route in ROUTES}
    by_start = [(path.partition("{")[0], access) for path, access in access_of.items() if "{" in path]

    def check(request: web.Request) -> None:
        path, config = request.path, service.config
        access = access_of.get(path) or next(
            (each for start, each in by_start if path.startswith(start)), None
        )
        if access == "admin":
            refuse_pages(request)
        elif access == "api" and config.api_key is None:
            refuse_other_sites(request, config.host)
        if access := keyed.get(request.match_info.route):
            _check_access(config, access, request)

    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            check(request)
            return await handler(request)
        except Exception as error:
            return failure_response(request, error)

    return gate


def _check_access(config: Config, access: Access, request: web.Request) -> None:
    needed = config.admin_key or config.api_key if access == "admin" else config.api_key
    if needed is None:
        return
    offered = _offered_keys(request)
    if _has(offered, config.admin_key):
        return
    if not _has(offered, config.api_key):
        kind = "admin" if access == "admin" else "API"
        raise RequestError(
            f"This route needs the {kind} key, as `Authorization: Bearer KEY`.",
            status=401,
            code="invalid_api_key",
        )
    if access == "admin":
        raise RequestError(
            "This route needs the server's `admin_key`, which is not the API key.",
            status=403,
            code="forbidden",
        )


def _offered_keys(request: web.Request) -> list[str]:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]


def _has(offered: list[str], key: str | None) -> bool:
    return key is not None and any(
        hmac.compare_digest(each.strip().encode(errors="replace"), key.encode()) for each in offered
    )
