"""Routes that describe the model and the server."""

from aiohttp import web
from msgspec import Struct

from logitline.api.wire import json_response
from logitline.core import Service
from logitline.errors import RequestError


class ModelCard(Struct):
    id: str
    root: str
    max_model_len: int
    object: str = "model"
    owned_by: str = "logitline"
    created: int = 0


class ModelList(Struct):
    data: list[ModelCard]
    object: str = "list"


class ModelInfo(Struct):
    model_path: str
    tokenizer_path: str
    weight_version: str
    has_chat_template: bool
    is_generation: bool = True
    revision: str | None = None  # the commit of the hub model that the server started with


class Health(Struct):
    status: str = "ok"


async def models(service: Service, _: web.Request) -> web.Response:
    return json_response(
        ModelList([ModelCard(service.model_name, service.config.model, service.declared.ctx)])
    )


async def model_info(service: Service, _: web.Request) -> web.Response:
    fleet, tokenizer = service.fleet, service.tokenizer
    info = ModelInfo(fleet.model_path, tokenizer.path, fleet.weight_version, tokenizer.has_chat_template)
    info.revision = tokenizer.revision
    return json_response(info)


async def health(service: Service, _: web.Request) -> web.Response:
    if not service.fleet.healthy:
        raise RequestError("No replica is ready.", status=503, code="unavailable", retry_after=1)
    return json_response(Health())


async def status(service: Service, _: web.Request) -> web.Response:
    return json_response(service.fleet.status())


async def metrics(service: Service, _: web.Request) -> web.Response:
    source = service.fleet.metrics
    return web.Response(body=source.render(), headers={"Content-Type": source.content_type})
