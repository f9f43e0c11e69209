"""What one router core does on fake engines: one-token requests a second, open streams, memory. Linux only.

python -m benchmarks.fleet.router_load
"""

import asyncio
import itertools
import json
import multiprocessing
import os
import re
import socket
import statistics
import time
from pathlib import Path

import typer
import uvloop
from aiohttp import web

from benchmarks.fleet.traffic import connect
from tests.support.server import fake_engines, serve

BODY = {"prompt": list(range(100, 132)), "max_tokens": 1, "logprobs": 1}


class Repeater(asyncio.Protocol):
    """A client that costs almost nothing, since it shares its core with the engine."""

    def __init__(self, statuses):
        body = json.dumps(BODY)
        head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        self.request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        self.statuses = statuses
        self.received = b""

    def connection_made(self, transport):
        self.transport = transport
        transport.write(self.request)

    def data_received(self, data):
        self.received += data
        head, complete, body = self.received.partition(b"\r\n\r\n")
        if complete and len(body) >= int(re.search(rb"Content-Length: (\d+)", head)[1]):
            self.statuses.append(head[9:12])
            self.received = b""
            self.transport.write(self.request)


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 // 10**6


def pin(pid, cores):
    for thread in os.listdir(f"/proc/{pid}/task"):
        os.sched_setaffinity(int(thread), cores)


async def request_rate(port, pid, seconds):
    """Requests a second, and the share of its core that the server used."""
    loop, statuses = asyncio.get_running_loop(), []
    clients = [await loop.create_connection(lambda: Repeater(statuses), "127.0.0.1", port) for _ in range(64)]
    await asyncio.sleep(0.5)
    count, start, used = len(statuses), time.monotonic(), cpu_seconds(pid)
    await asyncio.sleep(seconds)
    count, elapsed, used = len(statuses) - count, time.monotonic() - start, cpu_seconds(pid) - used
    for transport, _ in clients:
        transport.close()
    assert set(statuses) == {b"200"}
    return count / elapsed, used / elapsed


def bare_server(listener):
    async def handle(request):
        return web.json_response({"tokens": len((await request.json())["prompt"])})

    app = web.Application()
    app.router.add_post("/v1/completions", handle)
    web.run_app(app, sock=listener, access_log=None, print=None, loop=uvloop.new_event_loop())


async def hold_streams(server, count, tokens):
    gaps = []

    async def stream(session):
        body = BODY | {"max_tokens": tokens, "ignore_eos": True, "stream": True, "return_token_ids": True}
        async with session.post("/v1/completions", json=body) as response:
            frames = [(time.monotonic(), line) async for line in response.content if b"token_ids" in line]
        ids = [each for _, line in frames for each in json.loads(line[6:])["choices"][0]["token_ids"]]
        assert len(ids) == tokens
        gaps.extend(later[0] - earlier[0] for earlier, later in itertools.pairwise(frames))
        return frames[0][0], frames[-1][0]

    start, used = time.monotonic(), cpu_seconds(server.process.pid)
    async with connect(server.url) as session:
        spans = await asyncio.gather(*(stream(session) for _ in range(count)))
    elapsed, used = time.monotonic() - start, cpu_seconds(server.process.pid) - used
    last_opened = max(first for first, _ in spans)
    print(
        f"{sum(last > last_opened for _, last in spans)} streams open at once: "
        f"{count * tokens / elapsed:.0f} tokens/s on {used / elapsed:.0%} of a core, "
        f"median gap {statistics.median(gaps):.2f} s, longest {max(gaps):.2f} s"
    )


def main(seconds: float = 3.0, rounds: int = 3, streams: int = 1000):
    server_core, *other_cores = sorted(os.sched_getaffinity(0))
    listener = socket.create_server(("127.0.0.1", 0))
    bare = multiprocessing.Process(target=bare_server, args=(listener,), daemon=True)
    bare.start()
    os.sched_setaffinity(0, other_cores)  # the engines inherit this

    with serve({"replicas": [fake_engines("--slots", 64)]}) as server:
        targets = {
            "bare aiohttp": (listener.getsockname()[1], bare.pid),
            "logitline": (int(server.url.rpartition(":")[2]), server.process.pid),
        }
        rates = {name: [] for name in targets}
        for _ in range(rounds):
            for name, (port, pid) in targets.items():
                pin(pid, [server_core])
                rates[name].append(uvloop.run(request_rate(port, pid, seconds)))
        medians = {name: statistics.median_low(measured) for name, measured in rates.items()}
        for name, (rate, share) in medians.items():
            print(f"{name}: {rate:.0f} requests/s on {share:.0%} of a core")
        print(f"ratio: {medians['logitline'][0] / medians['bare aiohttp'][0]:.2f}")
        print(f"peak memory: {peak_megabytes(server.process.pid)} MB")

    with serve({"replicas": [fake_engines("--slots", streams, "--step-delay", 0.1)]}) as server:
        pin(server.process.pid, [server_core])
        uvloop.run(hold_streams(server, streams, tokens=60))
        print(f"peak memory: {peak_megabytes(server.process.pid)} MB")


if __name__ == "__main__":
    typer.run(main)
