"""Routes by which people and trainers watch the fleet."""

from aiohttp import web
from msgspec import Struct

from logitline.api.wire import json_response
from logitline.core import Service
from logitline.dialects.bodies.decoding import decode_query
from logitline.dialects.bodies.strict import Strict


class Paused(Struct):
    is_paused: bool


class CurrentVersion(Struct):
    weight_version: str


class WorldQuery(Strict, kw_only=True):
    include_dp: bool = True


class World(Struct):
    world_size: int


class Load(Struct):
    num_running_reqs: int
    num_waiting_reqs: int


class Loads(Struct):
    loads: list[Load]  # one, for the whole fleet


async def status(service: Service, _: web.Request) -> web.Response:
    return json_response(service.fleet.status())


async def metrics(service: Service, _: web.Request) -> web.Response:
    source = service.fleet.metrics
    return web.Response(body=source.render(), headers={"Content-Type": source.content_type})


async def is_paused(service: Service, _: web.Request) -> web.Response:
    return json_response(Paused(service.fleet.status().paused))


async def weight_version(service: Service, _: web.Request) -> web.Response:
    return json_response(CurrentVersion(service.fleet.weight_version))


async def world_size(service: Service, request: web.Request) -> web.Response:
    """As in vLLM: the ranks of a replica, times the replicas."""
    replicas = (
        len(service.fleet.status().replicas) if decode_query(request.query, WorldQuery).include_dp else 1
    )
    return json_response(World(replicas * max(group.ranks for group in service.config.replicas)))


async def loads(service: Service, _: web.Request) -> web.Response:
    fleet = service.fleet.status()
    return json_response(Loads([Load(fleet.open_requests - fleet.queued_requests, fleet.queued_requests)]))
