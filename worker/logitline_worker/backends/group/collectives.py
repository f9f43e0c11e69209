"""Peers over torch.distributed: gloo between CPUs, and NCCL between GPUs. Only tensors' bytes are sent."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed
from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_worker.backends.group.link import START_SECONDS, Lose
from logitline_worker.backends.interface import Backend

distributed: Any = torch.distributed  # which declares few of its types

_AT_THE_START = timedelta(seconds=START_SECONDS)


class Seat(NamedTuple):
    """What one rank needs to meet the others."""

    store: Any  # where they leave their addresses
    rank: int
    size: int
    host: str  # its own address

    @classmethod
    def first(cls, server: socket.socket, size: int) -> "Seat":
        """Left to bind by itself, the store would listen on all interfaces."""
        (host, port, *_), own = server.getsockname(), server.detach()
        store = distributed.TCPStore(
            host, port, size, True, _AT_THE_START, wait_for_workers=False, master_listen_fd=own
        )
        return cls(store, 0, size, host)

    @classmethod
    def other(cls, store_host: str, store_port: int, rank: int, size: int, host: str) -> "Seat":
        return cls(distributed.TCPStore(store_host, store_port, size, False, _AT_THE_START), rank, size, host)


class _Peers:
    def __init__(self, group: Any, lose: Lose) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.patience = _AT_THE_START
        self._group, self._lose = group, lose


class SendingPeers(_Peers):
    """Each rank sends to each other. gloo's all-gather is slower, for it goes through another thread."""

    def exchange(self, own: Tensor, widths: Sequence[int], *, for_first: bool = False) -> Sequence[Tensor]:
        others = [rank for rank in range(self.size) if rank != self.rank]
        sources = [] if for_first and self.rank else others
        targets = [rank for rank in others if rank == 0 or not for_first]
        parts = {rank: own.new_empty(len(own), widths[rank]) for rank in sources}
        sent = own.contiguous() if targets else own
        rank, pending = self.rank, []
        try:
            for rank in sources:
                pending.append((rank, self._group.recv([parts[rank]], rank, 0)))
            for rank in targets:
                pending.append((rank, self._group.send([sent], rank, 0)))
            for rank, work in pending:  # noqa: B007 (the handler reads it)
                work.wait(self.patience)
        except RuntimeError as error:
            self._lose(f"rank {rank} is lost in a step: {' '.join(str(error).split()):.300}")
            raise
        return [parts.get(rank, own) for rank in range(self.size)] if sources else []


class GatheringPeers(_Peers):
    """One all-gather of parts padded to one width. On a GPU it only queues work, so it knows no patience."""

    def exchange(self, own: Tensor, widths: Sequence[int], *, for_first: bool = False) -> Sequence[Tensor]:
        padded = own.new_empty(len(own), max(widths))
        padded[:, : own.shape[1]] = own
        parts = own.new_empty(self.size, *padded.shape)
        self._group._allgather_base(parts.flatten(0, 1), padded).wait()
        return [part[:, :width] for part, width in zip(parts, widths, strict=True)]


def connect(seat: Seat, backend: Backend, lose: Lose) -> SendingPeers | GatheringPeers:
    """All ranks call this together."""
    try:
        if backend.buffer(1, 1).is_cuda:
            return GatheringPeers(nccl(seat), lose)
        return SendingPeers(gloo(seat), lose)
    except RuntimeError as error:
        raise LoadError(f"rank {seat.rank} at {seat.host} cannot reach the other ranks: {error}") from None


def gloo(seat: Seat) -> Any:
    kind = distributed.ProcessGroupGloo
    options = kind._Options()
    options._devices, options._threads = [kind.create_device(hostname=seat.host)], 1
    options._timeout = _AT_THE_START
    return kind(seat.store, seat.rank, seat.size, options)


def nccl(seat: Seat) -> Any:
    if not distributed.is_nccl_available():
        raise LoadError(f"ranks on GPUs need NCCL, and torch {torch.__version__} is built without it")
    # By itself, NCCL listens on any interface but loopback.
    if ipaddress.ip_address(seat.host).is_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = _AT_THE_START
    return distributed.ProcessGroupNCCL(seat.store, seat.rank, seat.size, options)
