"""What the serving benchmarks share: requests with fresh prompts, and a worker's memory."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.server import children_of


def fresh_prompt(length):
    """Random ids, so that the prefix cache never helps."""
    return [random.randrange(1000, 30000) for _ in range(length)]


def complete(server, body):
    status, reply = server.call("/v1/completions", {"ignore_eos": True} | body)
    assert status == 200, reply
    return reply


def seconds_for(server, clients, prompt_tokens, max_tokens, **options):
    """The time that so many requests take, sent at once."""
    bodies = [
        {"prompt": fresh_prompt(prompt_tokens), "max_tokens": max_tokens} | options for _ in range(clients)
    ]
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        list(pool.map(lambda body: complete(server, body), bodies))
        return time.perf_counter() - start


def memory_bytes(pid, field):
    """VmRSS is the resident memory now, and VmHWM its peak since `forget_peak`."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def forget_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def worker_megabytes(server, field="VmHWM"):
    [worker] = children_of(server.process.pid)
    return round(memory_bytes(worker, field) / 1e6)
