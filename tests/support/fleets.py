"""A Fleet in the test's own loop, over real fake-engine processes."""

import asyncio
import contextlib
import re
import subprocess
import time

from msgspec.structs import replace

from logitline.config.loading import parse_config
from logitline.fleet import Fleet
from logitline_protocol.fake import FINGERPRINT, FakeModel
from logitline_protocol.lines import Begin, Done, Params
from tests.support.server import FAKE_ENGINE


def config_of(*replicas, **settings):
    return parse_config({"replicas": list(replicas), "fleet": settings})


@contextlib.asynccontextmanager
async def fleet_from(config):
    fleet = Fleet(config)
    await fleet.start()
    try:
        await asyncio.wait_for(fleet.wait_ready(), 600)
        yield fleet
    finally:
        await fleet.close()


def running_fleet(*replicas, **settings):
    return fleet_from(config_of(*replicas, **settings))


@contextlib.contextmanager
def remote_engine(*flags, listen="tcp://127.0.0.1:0", env=None):
    """A fake engine that no router has started. The process has its `address`."""
    command = [*FAKE_ENGINE, "--listen", listen, "--exit-with-stdin", *map(str, flags)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
    ) as process:
        try:
            process.address = re.search(r"tcp://\S+", process.stderr.readline())[0]
            yield process
        finally:
            process.kill()


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        await asyncio.sleep(0.01)


def serving(fleet):
    return [replica for replica in fleet.status().replicas if replica.state == "serving"]


def in_flight(fleet):
    return sum(replica.in_flight for replica in fleet.status().replicas)


def metric(fleet, name):
    return float(re.search(rf"^logitline_{re.escape(name)} (.*)", fleet.metrics.render().decode(), re.M)[1])


def request(max_new=4, prompt=(5, 6, 7), n=1, **params):
    return [Begin(index, max_new, list(prompt), Params(choice=index, **params)) for index in range(n)]


def comparable(lines):
    """Each sequence's lines in turn, without the counts that lie outside the promise."""
    lines = sorted(lines, key=lambda line: line.slot)
    return [replace(line, cached=0, compiled=0) if isinstance(line, Done) else line for line in lines]


def oracle(begins, fingerprint=FINGERPRINT):
    return comparable(line for begin in begins for line in FakeModel(fingerprint).lines(begin))


async def read(ticket, first=()):
    """All of a ticket's lines, after any that were `first` taken from it."""
    try:
        async with asyncio.timeout(120):
            return comparable([*first, *[line async for lines in ticket for line in lines]])
    finally:
        ticket.close()


async def answer(fleet, begins):
    return await read(fleet.submit(begins))
