"""A group whose ranks are threads of this process. Their links and collectives are the real ones."""

import threading
from contextlib import contextmanager

from logitline_worker.backends.cpu.backend import CpuBackend
from logitline_worker.backends.group.leader import GroupBackend
from logitline_worker.backends.group.link import framed
from logitline_worker.backends.group.meeting import LOOPBACK, Address, await_ranks, join, listen_at
from logitline_worker.backends.group.messages import Leave
from logitline_worker.engine.follower import FollowingRank


def on_the_cpu(dtype="float32"):
    return lambda rank: CpuBackend(1 + rank % 2, print, dtype)


@contextmanager
def group(size, model, backend_of=None, own_model=None, lose=print):
    """Rank 0's back end. The other ranks have `own_model` where it has `model`."""
    backend_of, server = backend_of or on_the_cpu(), listen_at(LOOPBACK)
    address = Address(*server.getsockname())
    backends = [backend_of(rank) for rank in range(size)]

    def follow(rank):
        follower = FollowingRank(join(address, rank, size, lose, print), str(own_model or model), None, lose)
        follower.serve(rank, size, lambda quantized: backends[rank])

    threads = [threading.Thread(target=follow, args=(rank,), daemon=True) for rank in range(1, size)]
    for thread in threads:
        thread.start()
    links = await_ranks(server, size, lose)
    try:
        yield GroupBackend(backends[0], links, str(model), lose)
    finally:
        for link in links:
            link.let_go()
            link.send(framed(Leave()))
        for thread in threads:
            thread.join(10)
