"""Empties the prefix cache of every replica, and says which were out of reach."""

import asyncio
import logging

from logitline.errors import RequestError
from logitline.fleet.replicas.connection import Connection
from logitline.fleet.replicas.roster import Roster

_log = logging.getLogger("logitline")


async def flush_caches(connections: list[Connection], roster: Roster) -> str | None:
    asked = [each for each in connections if "flush" in each.ready.features]
    # A process of our own that is down comes back with an empty cache.
    missed = {
        replica.spec.name: "it cannot flush" if replica.connection else "it is down"
        for replica in roster.wanted.values()
        if replica.connection not in asked and (replica.connection or replica.spec.address)
    }
    staying = {connection for connection in asked if connection.staying}
    own = {replica.connection for replica in roster if not replica.spec.address}
    problems = zip(asked, await asyncio.gather(*(each.flush() for each in asked)), strict=True)
    failed = {
        each.name: problem
        for each, problem in problems
        if problem and each in staying and not (each.leaving and each in own)
    }
    if failed:
        raise RequestError(_not_flushed(failed | missed), status=502, code="flush_failed")
    if missed:
        _log.warning("%s", _not_flushed(missed))
    return _not_flushed(missed) or None


def _not_flushed(reasons: dict[str, str]) -> str:
    return " ".join(f"The cache of replica {name} was not flushed: {why}." for name, why in reasons.items())
