"""The command line that every engine process shares.

def main(listen: Listen = "stdio", allow_unauthenticated: AllowUnauthenticated = False,
         exit_with_stdin: ExitWithStdin = False) -> None:
    with exit_on_setup_error():
        listener = open_listener(listen, allow_unauthenticated, exit_with_stdin)
        engine = load_slowly()
    serve(engine, listener)
"""

import ipaddress
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

from logitline_protocol.engine import LoadError
from logitline_protocol.transport.curve import KEY_VARIABLE
from logitline_protocol.transport.listener import Listener, SetupError
from logitline_protocol.transport.stdio_listener import StdioListener
from logitline_protocol.transport.zmq_listener import ZmqListener

__all__ = [
    "KEY_VARIABLE",
    "AllowUnauthenticated",
    "ExitWithStdin",
    "Listen",
    "SetupError",
    "exit_on_setup_error",
    "open_listener",
    "watch_stdin",
]

Listen = Annotated[
    str, typer.Option("--listen", metavar="ADDRESS", help="ipc://PATH, tcp://HOST:PORT or stdio.")
]
AllowUnauthenticated = Annotated[
    bool,
    typer.Option(
        "--allow-unauthenticated",
        help=f"Listen beyond loopback without {KEY_VARIABLE}, open to anyone who can reach the port.",
    ),
]
ExitWithStdin = Annotated[
    bool, typer.Option("--exit-with-stdin", help="Exit when stdin closes, as it does when the parent dies.")
]


@contextmanager
def exit_on_setup_error() -> Iterator[None]:
    """Turn SetupError and LoadError into one line on stderr and exit code 2."""
    try:
        yield
    except (SetupError, LoadError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        raise SystemExit(2) from None


def open_listener(
    listen: str, allow_unauthenticated: bool = False, exit_with_stdin: bool = False
) -> Listener:
    """Call this before loading a model: a bad address fails at once, and a HELLO waits for `serve`."""
    if listen == "stdio":
        return StdioListener(exit_with_stdin=exit_with_stdin)
    key = os.environ.get(KEY_VARIABLE)
    if listen.startswith("tcp://"):
        listen = bind_address(listen, beyond_loopback=bool(key) or allow_unauthenticated)
    elif not listen.startswith("ipc://"):
        raise SetupError(f"--listen must be ipc://PATH, tcp://HOST:PORT or stdio, not {listen!r}")
    listener = ZmqListener(listen, key)
    if listen.startswith("tcp://"):
        print(f"listening on {listener.address}", file=sys.stderr, flush=True)
    if exit_with_stdin:
        watch_stdin()
    return listener


def bind_address(listen: str, *, beyond_loopback: bool) -> str:
    """A tcp address with its host resolved, so that what is checked is what is bound."""
    host, _, port = listen.removeprefix("tcp://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise SetupError(f"--listen needs a host and a port, as in tcp://127.0.0.1:5555, not {listen!r}")
    try:
        found = socket.getaddrinfo("0.0.0.0" if host == "*" else host.strip("[]"), None)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {listen}: {error}") from None
    ip = min((ipaddress.ip_address(entry[4][0]) for entry in found), key=lambda ip: ip.version)
    if not (ip.is_loopback or beyond_loopback):
        raise SetupError(
            f"{listen} can be reached from other machines: "
            f"set {KEY_VARIABLE} here and on the router, or pass --allow-unauthenticated"
        )
    return f"tcp://{ip}:{int(port)}" if ip.version == 4 else f"tcp://[{ip}]:{int(port)}"


def watch_stdin() -> None:
    threading.Thread(target=_exit_with_stdin, name="stdin", daemon=True).start()


def _exit_with_stdin() -> None:
    with suppress(OSError):
        while os.read(0, 4096):
            pass
    # The main thread may be deep in a download or a kernel, and nobody is left to hand slots back to.
    os._exit(0)
