"""GET /openapi.json, generated from the routes' msgspec schemas."""

import re
from importlib.metadata import version
from typing import Any

import msgspec
from aiohttp import web

from logitline.api.failures import ErrorReply
from logitline.api.routes import ROUTES, Route
from logitline.api.wire import json_response
from logitline.dialects.administration import PauseBody

_VARIABLE = re.compile(r"\{(\w+)[^}]*\}")  # in a path, with aiohttp's pattern after its name


async def openapi(_: web.Request) -> web.Response:
    return json_response(document())


def document() -> dict[str, Any]:
    types = list(
        {ErrorReply: None} | dict.fromkeys(t for r in ROUTES for t in (r.body, r.reply) if t is not None)
    )
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    contents = {
        kind: {"application/json": {"schema": schema}} for kind, schema in zip(types, schemas, strict=True)
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "logitline",
            "version": version("logitline"),
            "description": "In a request, a null field counts as absent. These pass and change nothing: "
            "user, metadata, store, service_tier, safety_identifier and prompt_cache_*. "
            "So do the other fields of OpenAI, vLLM and SGLang, at values that ask for nothing.",
        },
        "paths": {
            _VARIABLE.sub(r"{\1}", route.path): {
                method.lower(): _operation(route, contents) for method in route.methods
            }
            for route in ROUTES
        },
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, contents: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    replies = contents.get(route.reply, {"text/plain": {}})
    if "stream" in getattr(route.body, "__struct_fields__", ()):
        replies = replies | {"text/event-stream": {}}
    operation: dict[str, Any] = {
        "summary": route.summary,
        "responses": {
            "200": {"description": "The reply", "content": replies},
            "default": {"description": "An error", "content": contents[ErrorReply]},
        },
    }
    if names := _VARIABLE.findall(route.path):
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
        ]
    if route.query is not None:
        [schema] = msgspec.json.schema_components([route.query])[1].values()
        operation["parameters"] = [
            {"name": name, "in": "query", "schema": field} for name, field in schema["properties"].items()
        ]
    if route.body is not None:
        operation["requestBody"] = {"required": route.body is not PauseBody, "content": contents[route.body]}
    if route.access != "open":
        operation["security"] = [{}, {"key": []}]  # a server without keys needs none
    return operation
