"""`logitline status`: a running router's replicas and their load."""

import os
from contextlib import closing
from typing import Annotated

import msgspec
import typer

from logitline.errors import StartupError
from logitline.status import FleetStatus

_PATIENCE = 10.0


def status(
    url: Annotated[
        str, typer.Argument(help="A router, or a worker's tcp:// or ipc:// address.")
    ] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None, typer.Option(envvar=["LOGITLINE_API_KEY", "LOGITLINE_ADMIN_KEY"], help="Either key.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show a running router's replicas and their load. Exits with 1 if it cannot serve."""
    if url.startswith(("tcp://", "ipc://")):
        import asyncio

        print(asyncio.run(_greet_worker(url)))
        return
    fleet = _fetch(url if "://" in url else f"http://{url}", api_key)
    if json:
        print(msgspec.json.format(msgspec.json.encode(fleet)).decode())
    else:
        _show(fleet)
    raise typer.Exit(0 if fleet.healthy else 1)


async def _greet_worker(address: str) -> str:
    """Its READY line. An orchestrator's probes use this."""
    from logitline.fleet.replicas.handshake import Lost, greet
    from logitline_protocol.codec import ProtocolError, encode
    from logitline_protocol.links import KEY_VARIABLE, LinkClosed, ZmqLink

    try:
        with closing(ZmqLink(address, os.environ.get(KEY_VARIABLE))) as link:
            return encode(await greet(link, _PATIENCE))
    except (Lost, LinkClosed, ProtocolError) as error:
        raise StartupError(f"cannot reach {address}: {error}") from None


def _fetch(url: str, key: str | None) -> FleetStatus:
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    address = url.rstrip("/").removesuffix("/v1") + "/status"
    try:
        request = Request(address, headers={"Authorization": f"Bearer {key}"} if key else {})
        with urlopen(request, timeout=_PATIENCE) as response:
            return msgspec.json.decode(response.read(), type=FleetStatus)
    except HTTPError as error:
        hint = "; give its key with --api-key" if error.code in (401, 403) else ""
        raise StartupError(f"{address} answered {error.code} {error.reason}{hint}") from None
    except (msgspec.DecodeError, HTTPException):
        raise StartupError(f"{url} is not a logitline router") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot reach {url}: {getattr(error, 'reason', error)}") from None


def _show(fleet: FleetStatus) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    # Without markup, because names and problems may hold any text.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    state = "not serving" if not fleet.healthy else "paused" if fleet.paused else "serving"
    console.print(f"{fleet.model}, weight version {fleet.weight_version}: {state}")
    console.print(f"{fleet.open_requests} requests open, {fleet.queued_requests} of them queued")
    for adapter in fleet.adapters:
        console.print(f"Adapter {adapter.name}: {adapter.path}")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in "replica", "state", "running", "waiting", "KV", "served", "restarts", "fingerprint":
        table.add_column(heading, overflow="fold")
    for replica in fleet.replicas:
        table.add_row(
            replica.name,
            replica.state,
            f"{replica.running}/{max(replica.slots, 1)}" if replica.context else "",
            str(replica.waiting),
            f"{replica.pages_used / replica.pages_total:.0%}" if replica.pages_total else "",
            str(replica.served),
            str(replica.restarts),
            replica.fingerprint,
        )
    console.print(table)
    for replica in fleet.replicas:
        if replica.problem:
            console.print(f"{replica.name} was last down because {replica.problem}")
        if replica.warning:
            console.print(f"{replica.name}: {replica.warning}")
    if fleet.config_problem:
        console.print(f"The last edit of the config was not taken: {fleet.config_problem}")
