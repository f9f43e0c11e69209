"""Routes that describe the model and the server."""

import asyncio
from importlib import metadata

from aiohttp import web
from msgspec import Struct

from logitline.api.wire import json_response
from logitline.core import Service
from logitline.core.request import Item
from logitline.core.sampling_defaults import SamplingDefaults
from logitline.errors import RequestError
from logitline.limits import Limits
from logitline_protocol.lines import Params

_VERSION = metadata.version("logitline")
_PROBE_SECONDS = 20


class ModelCard(Struct):
    id: str
    root: str
    max_model_len: int
    object: str = "model"
    owned_by: str = "logitline"
    created: int = 0
    parent: str | None = None  # an adapter's base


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


class TokenizerInfo(Struct):
    """vLLM's, in the words of tokenizer_config.json."""

    name_or_path: str
    model_max_length: int
    chat_template: str | None
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    all_special_tokens: list[str]


class Version(Struct):
    version: str


class ServerInfo(Struct):
    """SGLang's names, where it has one. Each field is chosen, so that no key or address can slip in."""

    version: str
    model_path: str
    tokenizer_path: str
    revision: str | None
    served_model_name: str
    weight_version: str
    context_length: int
    vocab_size: int
    dp_size: int  # the replicas
    features: list[str]
    sampling_defaults: str
    default_sampling_params: SamplingDefaults
    limits: Limits
    enable_return_routed_experts: bool
    enable_memory_saver: bool = False
    tp_size: int = 1  # the most ranks of a local worker


class Health(Struct):
    status: str = "ok"


async def models(service: Service, _: web.Request) -> web.Response:
    return json_response(ModelList([_card(service, name) for name in service.models.listed()]))


async def model(service: Service, request: web.Request) -> web.Response:
    return json_response(_card(service, request.match_info["id"]))


def _card(service: Service, asked: str) -> ModelCard:
    models, base = service.models, service.config.model
    name, adapter = models.choose(asked)
    if not adapter:
        return ModelCard(name, base, service.declared.ctx)
    loaded = service.fleet.adapters.get(adapter)
    path = loaded.path if loaded else service.config.lora[adapter]
    return ModelCard(name, path, service.declared.ctx, parent=models.choose(base)[0])


async def model_info(service: Service, _: web.Request) -> web.Response:
    fleet, tokenizer = service.fleet, service.tokenizer
    info = ModelInfo(fleet.model_path, tokenizer.path, fleet.weight_version, tokenizer.has_chat_template)
    info.revision = tokenizer.revision
    return json_response(info)


async def tokenizer_info(service: Service, _: web.Request) -> web.Response:
    return json_response(describe_tokenizer(service))


def describe_tokenizer(service: Service) -> TokenizerInfo:
    tokenizer = service.tokenizer
    bos, eos, pad, unk = map(tokenizer.named_tokens.get, ("bos_token", "eos_token", "pad_token", "unk_token"))
    template, special = tokenizer.chat_template or None, list(tokenizer.vocabulary.special_names)
    return TokenizerInfo(tokenizer.path, service.declared.ctx, template, bos, eos, pad, unk, special)


async def version(service: Service, _: web.Request) -> web.Response:
    return json_response(Version(_VERSION))


async def server_info(service: Service, _: web.Request) -> web.Response:
    fleet, config, declared = service.fleet, service.config, service.declared
    info = ServerInfo(
        version=_VERSION,
        model_path=fleet.model_path,
        tokenizer_path=service.tokenizer.path,
        revision=service.tokenizer.revision,
        served_model_name=service.model_name,
        weight_version=fleet.weight_version,
        context_length=declared.ctx,
        vocab_size=declared.vocab,
        dp_size=len(fleet.status().replicas),
        tp_size=max(group.ranks for group in config.replicas),
        features=sorted(declared.features),
        sampling_defaults=config.sampling_defaults,
        default_sampling_params=service.sampling_defaults,
        limits=config.limits,
        enable_return_routed_experts=bool(declared.routing),
    )
    return json_response(info)


async def health(service: Service, _: web.Request) -> web.Response:
    _check_healthy(service)
    return json_response(Health())


async def health_generate(service: Service, _: web.Request) -> web.Response:
    _check_healthy(service)
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            with service.start(service.make_request([Item([0], 1, Params())], {})) as serving:
                await serving.collect()
    except TimeoutError:
        raise _unavailable(f"No token came within {_PROBE_SECONDS} seconds.") from None
    except RequestError as error:
        raise _unavailable(error.message) from None
    if not serving.usage().completion:
        raise _unavailable("The request was aborted before its token came.")
    return json_response(Health())


def _check_healthy(service: Service) -> None:
    if not service.fleet.healthy:
        raise _unavailable("No replica is ready.")


def _unavailable(message: str) -> RequestError:
    return RequestError(message, status=503, code="unavailable", retry_after=1)
