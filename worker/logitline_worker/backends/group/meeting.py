"""How ranks find each other: rank 0 listens at the rendezvous until all others have connected."""

import ipaddress
import socket
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

from logitline_protocol.engine import LoadError
from logitline_worker.backends.group.link import Link, Lose, framed, receive
from logitline_worker.backends.group.messages import Join, Leave

_JOIN_SECONDS, _JOIN_BYTES = 5.0, 1024  # after which a caller is taken for something else
_RETRY_SECONDS = 0.5


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not (host and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 2**16):
            raise LoadError(f"--rendezvous needs a host and a port, as in 10.0.0.1:5556, not {text!r}")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


LOOPBACK = Address("127.0.0.1", 0)


def listen_at(address: Address) -> socket.socket:
    try:
        family, *_, place = min(socket.getaddrinfo(*address, type=socket.SOCK_STREAM))
        if ipaddress.ip_address(place[0]).is_unspecified:
            raise LoadError(f"--rendezvous needs the address at which the others reach rank 0, not {address}")
        return socket.create_server(place, family=family)
    except (OSError, UnicodeError) as error:
        raise LoadError(f"rank 0 cannot listen on {address}: {error}") from None


def await_ranks(server: socket.socket, size: int, lose: Lose) -> list[Link]:
    """The links to rank 1 and on. Afterwards, nothing listens at the rendezvous."""
    links: dict[int, Link] = {}
    with server:
        while len(links) < size - 1:
            connection, _ = server.accept()
            try:
                join = receive(connection, lambda: _JOIN_SECONDS, _JOIN_BYTES)
            except OSError:
                join = None
            if not isinstance(join, Join):
                connection.close()
            elif objection := _objection(join, size, is_taken=join.rank in links):
                Link(connection, join.rank, lambda reason: None).send(framed(Leave(objection)))
                raise LoadError(objection)
            else:
                links[join.rank] = Link(connection, join.rank, lose)
    return [links[rank] for rank in sorted(links)]


def join(address: Address, rank: int, size: int, lose: Lose, report: Callable[[str], None]) -> Link:
    """Tries until rank 0 is there, since machines start in any order."""
    said = ""
    while True:
        try:
            connection = socket.create_connection(address, _JOIN_SECONDS)
            connection.settimeout(None)
            connection.sendall(framed(Join(version("logitline"), rank, size)))
            return Link(connection, 0, lose)
        except (OSError, UnicodeError) as error:
            if str(error) != said:
                report(f"rank {rank} is waiting for rank 0 at {address}: {(said := str(error))}")
            time.sleep(_RETRY_SECONDS)


def _objection(join: Join, size: int, *, is_taken: bool) -> str:
    if join.release != version("logitline"):
        return f"rank {join.rank} is logitline {join.release!a:.50}, and rank 0 is {version('logitline')}"
    if join.size != size or not 0 < join.rank < size:
        return f"rank {join.rank} has --tensor-parallel {join.size}, and rank 0 has {size}"
    return f"two processes are rank {join.rank}: each machine needs its own --node-rank" if is_taken else ""
