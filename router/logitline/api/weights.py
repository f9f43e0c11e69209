"""Routes that change the weights and the adapters."""

from typing import Any

from aiohttp import web

from logitline.api.outcome import Outcome
from logitline.api.wire import read_json
from logitline.config.schema import OneLine
from logitline.core import Service
from logitline.dialects import administration
from logitline.dialects.administration import LoadBody, UnloadBody, UpdateBody, UpdateOptions
from logitline.errors import RequestError

# Of vLLM, prime-rl, SGLang and slime.
TRANSFER_PATHS = (
    "/init_weight_transfer_engine",
    "/shutdown_weight_transfer_engine",
    "/start_weight_update",
    "/finish_weight_update",
    "/init_broadcaster",
    "/init_weights_update_group",
    "/destroy_weights_update_group",
    "/begin_weight_update",
    "/end_weight_update",
    "/update_weights_from_distributed",
    "/update_weights_from_tensor",
    "/update_weights_from_ipc",
    "/update_weight_version",
    "/load_lora_adapter_from_tensors",
    "/pull_weights",
)


class FolderBody(UpdateOptions, kw_only=True):
    """prime-rl's. vLLM has a route of the same name for NCCL, which sends `update_info` instead."""

    weight_dir: OneLine | None = None
    update_info: Any = None


async def update_from_disk(service: Service, request: web.Request) -> Outcome:
    body = await read_json(request, UpdateBody, service.config.limits)
    version, warning = await administration.update(service, body.model_path, body)
    return Outcome(True, "The weights are updated.", version, warning=warning)


async def update_from_folder(service: Service, request: web.Request) -> Outcome:
    body = await read_json(request, FolderBody, service.config.limits)
    if body.weight_dir is None or body.update_info is not None:
        raise _no_transfer("weight_dir" if body.update_info is None else "update_info")
    try:
        version, warning = await administration.update(service, body.weight_dir, body)
    except RequestError as error:
        error.param = "weight_dir" if error.param == "model_path" else error.param
        raise
    return Outcome(True, "The weights are updated.", version, warning=warning, status="ok")


async def refuse_transfer(service: Service, _: web.Request) -> Outcome:
    raise _no_transfer(None)


async def load_adapter(service: Service, request: web.Request, replaces: bool) -> Outcome:
    """`replaces` is the route's default for a name that is in use."""
    body = await read_json(request, LoadBody, service.config.limits)
    replaces = replaces if body.load_inplace is None else body.load_inplace
    await service.models.load(body.lora_name, body.lora_path, replaces)
    return Outcome(True, "The adapter is loaded.", loaded_adapters=service.models.paths())


async def unload_adapter(service: Service, request: web.Request) -> Outcome:
    body = await read_json(request, UnloadBody, service.config.limits)
    await service.models.unload(body.lora_name)
    return Outcome(True, "The adapter is unloaded.", loaded_adapters=service.models.paths())


def _no_transfer(field: str | None) -> RequestError:
    return RequestError(
        "Weights come only by disk here, and not over NCCL or as tensors. Save them to a folder that the "
        "workers can read. Then send it as `model_path`, with any `weight_version`, to "
        "/update_weights_from_disk; as `weight_dir` to /update_weights; or, for an adapter, as `lora_path` "
        "to /v1/load_lora_adapter.",
        param=field,
        code="transfer_unsupported",
    )
