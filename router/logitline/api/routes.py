"""Every route, with who may call it and the schemas that /openapi.json is made from."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal

from aiohttp import web
from msgspec import Struct

from logitline.api import admin, information
from logitline.api.generation import serve_call, serve_function
from logitline.core import Service
from logitline.dialects.anthropic import MessagesCall, TokenCount, count_tokens
from logitline.dialects.anthropic_body import MessagesBody
from logitline.dialects.call import Call
from logitline.dialects.chat import ChatCall
from logitline.dialects.completions import CompletionCall
from logitline.dialects.decisions import DecisionCall
from logitline.dialects.generate import GenerateCall
from logitline.dialects.responses import ResponsesCall
from logitline.dialects.score import ScoreCall
from logitline.dialects.tokenize import (
    DetokenizeBody,
    Detokenized,
    TokenizeBody,
    Tokenized,
    detokenize,
    tokenize,
)
from logitline.status import FleetStatus

Access = Literal["open", "api", "admin"]


class Route(Struct, frozen=True):
    methods: tuple[str, ...]
    path: str
    summary: str
    handler: Callable[[Service, web.Request], Awaitable[web.StreamResponse]]
    reply: Any  # None is plain text
    body: Any = None
    access: Access = "api"


def _get(path: str, summary: str, handler: Any, reply: Any, access: Access = "api") -> Route:
    return Route(("GET",), path, summary, handler, reply, None, access)


def _call(path: str, summary: str, dialect: type[Call]) -> Route:
    return Route(("POST",), path, summary, partial(serve_call, dialect), dialect.reply_schema, dialect.schema)


def _function(path: str, summary: str, function: Any, body: type, reply: type) -> Route:
    return Route(("POST",), path, summary, partial(serve_function, function, body), reply, body)


def _admin(path: str, summary: str, handler: Any, body: Any = None) -> Route:
    return Route(("POST",), path, summary, handler, admin.Outcome, body, "admin")


ROUTES = (
    _call("/v1/completions", "Continue or score prompts", CompletionCall),
    _call("/v1/chat/completions", "Answer a chat", ChatCall),
    _call("/v1/responses", "Answer a chat, in the dialect of OpenAI's Responses", ResponsesCall),
    _call("/v1/messages", "Answer a chat, in Anthropic's dialect", MessagesCall),
    _function("/v1/messages/count_tokens", "A chat's length", count_tokens, MessagesBody, TokenCount),
    _call("/generate", "Continue or score prompts, in SGLang's dialect", GenerateCall),
    _call("/v1/score", "The probabilities of labels after each item", ScoreCall),
    _call("/v1/decisions", "Answer predicates, choices and scores about one input", DecisionCall),
    _function("/tokenize", "Text or a chat to ids", tokenize, TokenizeBody, Tokenized),
    _function("/detokenize", "Ids to text", detokenize, DetokenizeBody, Detokenized),
    _get("/v1/models", "The model's names and context length", information.models, information.ModelList),
    _get("/v1/models/{id:.+}", "One of those names", information.model, information.ModelCard),
    _get("/model_info", "The weights being served", information.model_info, information.ModelInfo),
    _get("/get_model_info", "The same as /model_info", information.model_info, information.ModelInfo),
    _get("/tokenizer_info", "Tokens and template", information.tokenizer_info, information.TokenizerInfo),
    _get("/version", "The version of logitline", information.version, information.Version),
    _get("/server_info", "The server's settings", information.server_info, information.ServerInfo),
    _get("/get_server_info", "The same as /server_info", information.server_info, information.ServerInfo),
    _get("/health_generate", "Whether a token comes", information.health_generate, information.Health),
    _get("/health", "Whether a request can be served", information.health, information.Health, "open"),
    _get("/status", "The replicas and their load", information.status, FleetStatus),
    _get("/metrics", "Metrics for Prometheus", information.metrics, None),
    _admin("/abort_request", "End requests with their partial output", admin.abort, admin.AbortBody),
    _admin("/pause_generation", "Hold new requests", admin.pause),
    _admin("/continue_generation", "Let held requests go", admin.resume),
    _admin("/update_weights_from_disk", "Serve another checkpoint", admin.update_weights, admin.UpdateBody),
    Route(
        ("GET", "POST"), "/flush_cache", "Empty the prefix caches", admin.flush, admin.Outcome, None, "admin"
    ),
)
