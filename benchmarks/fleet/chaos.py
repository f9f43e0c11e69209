"""Kill, scale and overload a fleet behind a real router, and check every reply against its oracle.

python -m benchmarks.fleet.chaos kills|scaling|overload
"""

import asyncio
import contextlib
import itertools
import os
import random
import re
import signal
import time
from collections import Counter

import typer

from benchmarks.fleet.traffic import Failed, complete, connect, oracle, random_body, run_clients
from tests.support.server import children_of, fake_engines, is_running, serve, wait_for

app = typer.Typer(add_completion=False, result_callback=lambda figures: print(figures))


def engines(count):
    return {"replicas": [fake_engines("--step-delay", 0.002, count=count)]}


def failovers(server):
    return int(float(re.search(r"^logitline_failovers_total (.*)", server.call("/metrics")[1], re.M)[1]))


def holdings(server):
    """All that the router and its replicas hold, of which a run must leave no more than it found."""
    status, pid = server.status(), server.process.pid
    return {
        "requests": status["open_requests"],
        "slots": sum(each["in_flight"] + each["running"] + each["waiting"] for each in status["replicas"]),
        "replicas down": sum(each["state"] != "serving" for each in status["replicas"]),
        "children": len(children_of(pid)),
        # Whether the router has yet noticed the end of our own last connection is a race.
        "descriptors": min(time.sleep(0.01) or len(os.listdir(f"/proc/{pid}/fd")) for _ in range(5)),
    }


def left_over(server, before):
    def excess():
        return {
            name: count - before[name] for name, count in holdings(server).items() if count > before[name]
        }

    with contextlib.suppress(AssertionError):
        wait_for(lambda: not excess(), seconds=30)
    extra, children = excess(), children_of(server.process.pid)
    server.stop()
    orphans = sum(map(is_running, children))
    return extra | ({"orphans": orphans} if orphans else {})


async def kill_at_intervals(server, seconds, rng, killed):
    while True:
        await asyncio.sleep(seconds)
        if replicas := await asyncio.to_thread(server.serving):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid := rng.choice(replicas)["pid"], signal.SIGKILL)
                killed.append(pid)


@app.command()
def kills(requests: int = 20_000, clients: int = 64, every: float = 3.0, seed: int = 0):
    """Four fake engines, one of them killed every few seconds, and a tenth of the clients hanging up."""
    rng, killed = random.Random(seed), []
    bodies = iter([random_body(rng) for _ in range(requests)])

    async def run(server):
        killer = asyncio.create_task(kill_at_intervals(server, every, rng, killed))
        outcomes = await run_clients(server.url, clients, bodies, cancelled_share=0.1, seed=seed)
        killer.cancel()
        return dict(outcomes)

    with serve(engines(4)) as server:
        before = holdings(server)
        figures = {"outcomes": asyncio.run(run(server)), "kills": len(killed), "failovers": failovers(server)}
        return figures | {"left over": left_over(server, before)}


@app.command()
def scaling(rounds: int = 20, clients: int = 32, seed: int = 0):
    """Edit the count from 1 to 4 and back, again and again, under load."""
    rng = random.Random(seed)

    def scale(server):
        for count in [4, 1] * rounds:
            server.write_config(engines(count))
            wait_for(
                lambda count=count: (
                    [each["served"] > 0 for each in server.status()["replicas"]] == [True] * count
                )
            )

    async def run(server):
        scaler = asyncio.create_task(asyncio.to_thread(scale, server))
        bodies = iter(lambda: None if scaler.done() else random_body(rng), None)
        outcomes = await run_clients(server.url, clients, bodies)
        await scaler
        return dict(outcomes)

    with serve(engines(1)) as server:
        before = holdings(server)
        return {"outcomes": asyncio.run(run(server)), "left over": left_over(server, before)}


@app.command()
def overload(seconds: float = 20.0, factor: float = 3.0, patience: float = 2.0, seed: int = 0):
    """Goodput is right replies a second within the clients' patience, when more come than can be served."""
    rng = random.Random(seed)
    bodies = (random_body(rng) | {"n": 1, "max_tokens": 8} for _ in itertools.count())

    async def capacity(url):
        start = time.monotonic()
        timed = iter(lambda: next(bodies) if time.monotonic() < start + seconds / 2 else None, None)
        return (await run_clients(url, 32, timed))["right"] / (time.monotonic() - start)

    async def flood(url, rate):
        outcomes = Counter()

        async def send(body):
            try:
                reply = await asyncio.wait_for(complete(session, body), patience)
                outcomes["right" if reply == oracle(body) else "wrong"] += 1
            except (Failed, TimeoutError) as error:
                outcomes[str(error) or "too late"] += 1

        start = time.monotonic()
        async with connect(url) as session, asyncio.TaskGroup() as tasks:
            due = start
            while (due := due + rng.expovariate(rate)) < start + seconds:
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(send(next(bodies)))
        return dict(outcomes), outcomes["right"] / (time.monotonic() - start)

    replicas = [fake_engines("--slots", 4, "--step-delay", 0.01, count=2)]
    with serve({"replicas": replicas, "fleet": {"max_queued_requests": 64}}) as server:
        most = asyncio.run(capacity(server.url))
        outcomes, goodput = asyncio.run(flood(server.url, factor * most))
        return {"outcomes": outcomes, "capacity": round(most, 1), "goodput share": round(goodput / most, 3)}


if __name__ == "__main__":
    app()
