"""The largest request that is allowed on each axis, and on pairs of axes, each beside a stream.

python -m benchmarks.serving.largest [--only REGEX]

A case passes if the stream never waits a second, no replica restarts, and the router grows by at most 100 MB
more than the body and the reply. Router and worker run under a cap on their memory. Some of these requests
are days of work, so the client hangs up after `--seconds`, and then nothing is allowed for a reply. Those
with the largest replies are always read to their end.
"""

import http.client
import json
import re
import resource
import subprocess
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import combinations
from urllib.parse import urlsplit

import typer

from benchmarks.serving.extremes import AXES, CONFLICTS, OTHER_ROUTES, request_for
from benchmarks.serving.load import complete, forget_peak, memory_bytes
from logitline.config import DEFAULT_MODEL
from tests.support.server import LOGITLINE, serve, wait_for

LONGEST_GAP = 1.0
ALLOWANCE, KEPT = 100e6, 10e6
ROUTER_CAP, WORKER_CAP = 2**30, 3 * 2**30
KV_TOKENS = 32_768
WHOLE = {"context + prompt top", "packed prompt top + context", "n + top", "beams + top"}


def connect(server, timeout):
    address = urlsplit(server.url)
    return closing(http.client.HTTPConnection(address.hostname, address.port, timeout=timeout))


class Stream(threading.Thread):
    """Reads tokens until it is told to stop, and remembers its longest wait."""

    def __init__(self, server):
        super().__init__()
        self.server, self.flowing, self.over = server, threading.Event(), threading.Event()
        self.longest_gap = float("inf")  # unless it lasts to the end

    def run(self):
        body = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True, "seed": 1}
        with connect(self.server, 120) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            last, longest = None, 0.0
            for line in connection.getresponse():
                if line.startswith(b'data: {"id"'):
                    now = time.perf_counter()
                    last, longest = now, max(longest, now - (last or now))
                    self.flowing.set()
                    if self.over.is_set():
                        self.longest_gap = longest
                        return


def send(server, path, data, seconds):
    """The status, or None if the reply did not start in time, and the reply's size."""
    status, size = None, 0
    with connect(server, seconds) as connection, suppress(TimeoutError):
        connection.request("POST", path, data)
        response = connection.getresponse()
        status = response.status
        while part := response.read(2**20):
            size += len(part)
    return status, size


def is_idle(server):
    status = server.status()
    return not status["open_requests"] and not any(each["in_flight"] for each in status["replicas"])


def measure(server, name, path, body, seconds):
    data, router = json.dumps(body, separators=(",", ":")).encode(), server.process.pid
    restarts = server.status()["replicas"][0]["restarts"]
    stream = Stream(server)
    stream.start()
    stream.flowing.wait(60)
    forget_peak(router)
    before = memory_bytes(router, "VmRSS")
    status, size = send(server, path, data, seconds)
    time.sleep(0.2)  # cancelling is part of the cost
    stream.over.set()
    stream.join()
    wait_for(lambda: is_idle(server), 600)
    grown = memory_bytes(router, "VmHWM") - before
    restarts = server.status()["replicas"][0]["restarts"] - restarts
    beyond = grown - len(data) - size
    passed = (
        stream.longest_gap < LONGEST_GAP and not restarts and beyond <= ALLOWANCE and status in (200, None)
    )
    print(
        f"{name:32} {status or 'open':>4}  body {len(data) / 1e6:5.1f} MB  reply {size / 1e6:5.1f} MB  "
        f"router {beyond / 1e6:+4.0f} MB beyond them  gap {stream.longest_gap:.2f} s  restarts {restarts}  "
        f"{'' if passed else 'FAILED'}",
        flush=True,
    )
    return passed


def _is_long(name):
    return "context" in name


def cap_memory(pid, size):
    resource.prlimit(pid, resource.RLIMIT_DATA, (size, size))


@contextmanager
def running_worker(model):
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/worker"
        flags = ["--listen", address, "--kv-tokens", str(KV_TOKENS), "--exit-with-stdin"]
        with subprocess.Popen([*LOGITLINE, "worker", model, *flags], stdin=subprocess.PIPE) as worker:
            cap_memory(worker.pid, WORKER_CAP)
            yield address


def main(model: str = DEFAULT_MODEL, only: list[str] = [], seconds: float = 5, warm: bool = True):  # noqa: B006
    pairs = [names for count in (1, 2) for names in combinations(AXES, count) if set(names) not in CONFLICTS]
    cases = {" + ".join(names): partial(request_for, names) for names in pairs} | OTHER_ROUTES
    # With the long prompt in the cache, a few seconds reach the part in which these cases differ.
    names = sorted(
        (name for name in cases if not only or any(re.search(word, name) for word in only)), key=_is_long
    )
    failed = []
    with running_worker(model) as address:
        while names:
            with serve({"model": model, "replicas": [{"address": address}]}) as server:
                router, server.timeout = server.process.pid, 600
                cap_memory(router, ROUTER_CAP)
                first_size = memory_bytes(router, "VmRSS")
                # A router that has kept memory from one case could hide what the next one takes.
                while names and memory_bytes(router, "VmRSS") < first_size + KEPT:
                    if warm and _is_long(names[0]):
                        complete(server, request_for(["context"])[1])
                    if not measure(
                        server, names[0], *cases[names[0]](), 900 if names[0] in WHOLE else seconds
                    ):
                        failed.append(names[0])
                    del names[0]
                # It might still be tokenizing for a client that has left, which an orderly stop waits for.
                server.process.kill()
    print(f"failed: {', '.join(failed) or 'none'}")
    raise typer.Exit(bool(failed))


if __name__ == "__main__":
    typer.run(main)
