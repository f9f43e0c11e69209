"""The router as a process: its port, its signals, its config file and its orderly end."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import uvloop
from aiohttp import web

from logitline.config import Config
from logitline.config.pinning import Pins
from logitline.config.watching import Edits
from logitline.errors import StartupError
from logitline.fleet import Fleet

if TYPE_CHECKING:
    from logitline.core import Service

Result = TypeVar("Result")

_log = logging.getLogger("logitline")

_BACKLOG = 2048
_OPEN_FILES = (65_536, 10_240)  # macOS may state no hard limit, and still refuse the first
_LAST_WORDS_SECONDS = 2.0
# By default the collector looks for cycles after 700 new objects, which a dozen open requests have, and then
# once more when they are older. The full collections stay about as far apart.
_COLLECTOR_THRESHOLDS = (10_000, 0, 5)


def run(read: Callable[[], Config], path: Path | None) -> None:
    """Serve until SIGTERM or SIGINT, and `read` again whenever `path` changes. Raises StartupError."""
    edits = None if path is None else Edits(path)
    config = read()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    _log.propagate = False
    _allow_many_connections()
    with _bind(config.host, config.port) as listener:
        uvloop.run(_Server(config, listener, edits, read).run())


class _Server:
    def __init__(
        self, config: Config, listener: socket.socket, edits: Edits | None, reread: Callable[[], Config]
    ):
        self._fleet = Fleet(config)
        self._listener = listener
        self._edits = edits
        self._reread = reread
        self._runner: web.AppRunner | None = None
        self._signalled = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in signal.SIGINT, signal.SIGTERM:
            loop.add_signal_handler(number, self._signalled.set)
        if self._edits is not None:
            loop.add_signal_handler(signal.SIGHUP, self._edits.force)
        try:
            await self._until_signal(asyncio.create_task(self._serve()))
            if self._runner is not None:
                await self._until_signal(asyncio.create_task(self._drain(self._runner)))
        finally:
            await self._fleet.close()

    async def _drain(self, runner: web.AppRunner) -> None:
        """aiohttp's own limit would run out twice, and then hang up on clients without a word."""
        if open_requests := self._fleet.status().open_requests:
            _log.info("Finishing %d open requests. Another Ctrl-C stops at once.", open_requests)
        async with asyncio.TaskGroup() as tasks:
            cleanup = tasks.create_task(runner.cleanup())
            await asyncio.wait([cleanup], timeout=self._fleet.config.fleet.drain_seconds)
            self._fleet.refuse_all()
            await asyncio.wait([cleanup], timeout=_LAST_WORDS_SECONDS)
            cleanup.cancel()

    async def _until_signal(self, work: asyncio.Task[None]) -> None:
        signalled = asyncio.create_task(self._signalled.wait())
        await asyncio.wait([work, signalled], return_when=asyncio.FIRST_COMPLETED)
        self._signalled.clear()
        signalled.cancel()
        work.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await work

    async def _serve(self) -> None:
        config = self._fleet.config
        host, port = self._listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        _log.info("Starting %s on %s", config.model, url)
        pins = await _on_a_thread(lambda: Pins(config))
        self._fleet = Fleet(pins.applied_to(config))  # the first has started nothing
        await self._fleet.start()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow_edits(pins))
                await self._open_port()
                await self._fleet.wait_ready()
                gc.freeze()  # or every full collection would walk through all that the imports have made
                gc.set_threshold(*_COLLECTOR_THRESHOLDS)
                if config.api_key is None and not ipaddress.ip_address(host).is_loopback:
                    _log.warning("There is no API key, so anyone who can reach the port can use the server.")
                _log.info("Ready at %s", url)
                await asyncio.Future()
        except* StartupError as errors:
            raise errors.exceptions[0] from None

    async def _open_port(self) -> None:
        """Load the tokenizer while the workers load the weights. /health then answers 503 until they have."""

        def make() -> tuple["Service", web.AppRunner]:
            from logitline.api import create_runner
            from logitline.core import Service

            service = Service(self._fleet)
            return service, create_runner(service, shutdown_timeout=None)

        service, runner = await _on_a_thread(make)
        await service.introduce_tokenizer()
        await runner.setup()
        self._runner = runner
        await web.SockSite(runner, self._listener, backlog=_BACKLOG).start()

    async def _follow_edits(self, pins: Pins) -> None:
        if self._edits is None:
            return
        async for _ in self._edits:
            try:
                await self._fleet.reconfigure(pins.applied_to(self._reread()))
            except StartupError as error:
                self._fleet.config_problem = str(error)
                _log.error("Keeping the old config: %s", error)
            else:
                self._fleet.config_problem = None
                _log.info("Reloaded the config")


async def _on_a_thread(work: Callable[[], Result]) -> Result:
    """Not the loop's executor, which Ctrl-C would have to wait for in the middle of a download."""
    done: Future[Result] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="loading", daemon=True).start()
    return await asyncio.wrap_future(done)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        address = socket.getaddrinfo(host.strip("[]"), port, family)[0][4]
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {host}: {error}") from None
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise StartupError(
            f"cannot listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from None


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 descriptors is fewer than the streams that one router holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            allowed = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
            return
