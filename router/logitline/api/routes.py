"""Every route, with who may call it and the schemas that /openapi.json is made from."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal

from aiohttp import web
from msgspec import Struct
from msgspec.structs import replace

from logitline.api import admin, fleet_state, information, weights
from logitline.api.generation import serve_call, serve_function
from logitline.api.outcome import Action, Outcome, report
from logitline.core import Service
from logitline.dialects.administration import LoadBody, PauseBody, UnloadBody, UpdateBody
from logitline.dialects.blocks.anthropic import MessagesCall, TokenCount, count_tokens
from logitline.dialects.blocks.anthropic_body import MessagesBody
from logitline.dialects.blocks.responses import ResponsesCall
from logitline.dialects.call import Call
from logitline.dialects.labels.decisions import DecisionCall
from logitline.dialects.labels.score import ScoreCall
from logitline.dialects.openai.chat import ChatCall
from logitline.dialects.openai.completions import CompletionCall
from logitline.dialects.openai.tokens import TokensCall
from logitline.dialects.sglang.generate import GenerateCall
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
    query: Any = None


def _get(path: str, summary: str, handler: Any, reply: Any, access: Access = "api") -> Route:
    return Route(("GET",), path, summary, handler, reply, None, access)


def _call(path: str, summary: str, dialect: type[Call]) -> Route:
    return Route(("POST",), path, summary, partial(serve_call, dialect), dialect.reply_schema, dialect.schema)


def _function(path: str, summary: str, function: Any, body: type, reply: type) -> Route:
    return Route(("POST",), path, summary, partial(serve_function, function, body), reply, body)


def _admin(path: str, summary: str, action: Action, body: Any = None, query: Any = None) -> Route:
    return Route(("POST",), path, summary, partial(report, action), Outcome, body, "admin", query)


def _load_adapter(replaces: bool) -> Action:
    return partial(weights.load_adapter, replaces=replaces)


ROUTES = (
    _call("/v1/completions", "Continue or score prompts", CompletionCall),
    _call("/v1/chat/completions", "Answer a chat", ChatCall),
    _call("/v1/responses", "Answer a chat, in the dialect of OpenAI's Responses", ResponsesCall),
    _call("/v1/messages", "Answer a chat, in Anthropic's dialect", MessagesCall),
    _function("/v1/messages/count_tokens", "A chat's length", count_tokens, MessagesBody, TokenCount),
    _call("/generate", "Continue or score prompts, in SGLang's dialect", GenerateCall),
    _call("/inference/v1/generate", "Continue or score token ids, in vLLM's dialect", TokensCall),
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
    _get("/status", "The replicas and their load", fleet_state.status, FleetStatus),
    _get("/metrics", "Metrics for Prometheus", fleet_state.metrics, None),
    _get("/v1/loads", "The open requests", fleet_state.loads, fleet_state.Loads),
    _get("/is_paused", "Whether new requests are held", fleet_state.is_paused, fleet_state.Paused),
    _get(
        "/get_weight_version", "The current version", fleet_state.weight_version, fleet_state.CurrentVersion
    ),
    _get("/weight_info", "The same", fleet_state.weight_version, fleet_state.CurrentVersion),
    replace(
        _get("/get_world_size", "Replicas times ranks", fleet_state.world_size, fleet_state.World),
        query=fleet_state.WorldQuery,
    ),
    # SGLang's
    _admin("/abort_request", "End requests with their partial output", admin.abort, admin.AbortBody),
    _admin("/pause_generation", "Hold requests", admin.pause_generation, PauseBody),
    _admin("/continue_generation", "Let held requests go", admin.resume),
    replace(_admin("/flush_cache", "Empty the prefix caches", admin.flush), methods=("GET", "POST")),
    _admin("/update_weights_from_disk", "Serve another checkpoint", weights.update_from_disk, UpdateBody),
    _admin("/load_lora_adapter", "Load or replace an adapter", _load_adapter(replaces=True), LoadBody),
    _admin("/unload_lora_adapter", "Unload an adapter", weights.unload_adapter, UnloadBody),
    # vLLM's and prime-rl's
    _admin("/abort_requests", "End these requests, or all", admin.abort_list, admin.AbortListBody),
    _admin("/pause", "Hold requests", admin.pause, query=admin.PauseQuery),
    _admin("/resume", "Let held requests go", admin.resume),
    _admin(
        "/reset_prefix_cache", "Empty the prefix caches", admin.reset_prefix_cache, query=admin.ResetQuery
    ),
    _admin("/update_weights", "Serve another checkpoint", weights.update_from_folder, weights.FolderBody),
    _admin("/v1/load_lora_adapter", "Load an adapter", _load_adapter(replaces=False), LoadBody),
    _admin("/v1/unload_lora_adapter", "Unload an adapter", weights.unload_adapter, UnloadBody),
    *(
        _admin(path, "Refused: weights come by disk", weights.refuse_transfer)
        for path in weights.TRANSFER_PATHS
    ),
)
