"""Peers over torch.distributed: gloo between CPUs, and NCCL between GPUs. Only tensors' bytes are sent."""

import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed
from torch import Tensor

from logitline_worker.backends.group.link import START_SECONDS, Lose

distributed: Any = torch.distributed  # which declares few of its types
Store = Any

_AT_THE_START = timedelta(seconds=START_SECONDS)


def host_store(server: socket.socket, size: int) -> Store:
    """Where ranks leave their addresses. Left to bind by itself, it would listen on all interfaces."""
    host, port = server.getsockname()[:2]
    return distributed.TCPStore(
        host, port, size, True, _AT_THE_START, wait_for_workers=False, master_listen_fd=server.detach()
    )


def dial_store(host: str, port: int, size: int) -> Store:
    return distributed.TCPStore(host, port, size, False, _AT_THE_START)


class GlooPeers:
    """Each rank sends to each other. gloo's all-gather is slower, for it goes through another thread."""

    def __init__(self, store: Store, rank: int, size: int, host: str, lose: Lose) -> None:
        """Waits for all ranks. `host` is the only address on which this one listens."""
        self.rank, self.size, self.patience = rank, size, _AT_THE_START
        self._lose = lose
        gloo = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._threads = [gloo.create_device(hostname=host)], 1
        options._timeout = _AT_THE_START
        self._group = gloo(store, rank, size, options)

    def exchange(self, own: Tensor, widths: Sequence[int], *, for_first: bool = False) -> Sequence[Tensor]:
        others = [rank for rank in range(self.size) if rank != self.rank]
        sources = [] if for_first and self.rank else others
        targets = [rank for rank in others if rank == 0 or not for_first]
        parts = {rank: own.new_empty(len(own), widths[rank]) for rank in sources}
        sent = own.contiguous() if targets else own
        rank = self.rank
        try:
            pending = []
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


def connect(store: Store, rank: int, size: int, host: str, lose: Lose) -> GlooPeers:
    return GlooPeers(store, rank, size, host, lose)
