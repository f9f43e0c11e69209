"""What the admin routes and Engine both take: a pause's mode, new weights, and adapters."""

from typing import ClassVar, Literal

from logitline.config.schema import OneLine, PauseName
from logitline.core import Service
from logitline.dialects.bodies.idle import ADAPTER, PAUSE, UPDATE, Idle
from logitline.dialects.bodies.strict import Strict
from logitline.dialects.call import new_id
from logitline.errors import RequestError

AnyPauseName = Literal["hold", "wait", "abort", "keep", "retract", "in_place"]


class ResumeBody(Strict, kw_only=True):
    idle: ClassVar[Idle] = PAUSE


class PauseBody(ResumeBody, kw_only=True):
    mode: AnyPauseName | None = None


class UpdateOptions(Strict, kw_only=True):
    idle: ClassVar[Idle] = UPDATE

    weight_version: OneLine | int | None = None
    abort_all_requests: bool = False
    keep_requests: bool = False


class UpdateBody(UpdateOptions, kw_only=True):
    model_path: OneLine


class UnloadBody(Strict, kw_only=True):
    idle: ClassVar[Idle] = ADAPTER

    lora_name: OneLine


class LoadBody(UnloadBody, kw_only=True):
    lora_path: OneLine
    load_inplace: bool | None = None


async def pause(service: Service, named: AnyPauseName | None, default: PauseName) -> PauseName:
    """SGLang's two ways to keep a request differ in its cache, which here changes no result."""
    asked = named or service.config.pause_mode or default
    mode: PauseName = "keep" if asked == "retract" or asked == "in_place" else asked
    await service.fleet.pause(mode)
    return mode


async def resume(service: Service) -> None:
    service.fleet.resume()


async def update(service: Service, path: str, options: UpdateOptions) -> tuple[str, str | None]:
    """Gives the new version, and any warning."""
    if options.abort_all_requests and options.keep_requests:
        text = "`keep_requests`: This cannot be combined with `abort_all_requests`."
        raise RequestError(text, param="keep_requests")
    # Weights without a name get one, since replies from different weights must not share a version.
    version = new_id()[:12] if options.weight_version is None else str(options.weight_version)
    warning = await service.fleet.update_weights(
        path, version, options.abort_all_requests, options.keep_requests
    )
    return version, warning
