"""The workloads of docs/performance.md, on each of several running servers in turn.

python -m benchmarks.serving.workloads http://127.0.0.1:8000 http://127.0.0.1:8081 [--only NAME]...
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, NamedTuple

import typer

from benchmarks.serving.load import complete, fresh_prompt
from tests.support.server import Router

PATIENCE_SECONDS = 900


class Workload(NamedTuple):
    clients: int
    stems: int
    branches: int  # requests that start with each stem
    stem_tokens: int
    own_tokens: int
    output_tokens: int
    unit: str
    echo: bool = False

    def shrunk(self, divisor):
        lengths = ("stem_tokens", "own_tokens", "output_tokens")
        return self._replace(**{name: -(-getattr(self, name) // divisor) for name in lengths})

    def bodies(self):
        fields = {"max_tokens": self.output_tokens, "temperature": 0.7 if self.output_tokens > 1 else 0}
        fields |= {"logprobs": 1, "echo": True} if self.echo else {"logprobs": 5}
        stems = [fresh_prompt(self.stem_tokens) for _ in range(self.stems)]
        prompts = (stem + fresh_prompt(self.own_tokens) for stem in stems for _ in range(self.branches))
        return [fields | {"prompt": prompt} for prompt in prompts]


USUAL = {
    "single": Workload(1, 2, 1, 0, 32, 128, "output tok/s"),
    "batch": Workload(16, 16, 1, 0, 128, 128, "output tok/s"),
    "long": Workload(8, 8, 1, 0, 1024, 128, "output tok/s"),
    "decide": Workload(4, 1, 64, 256, 24, 1, "req/s"),
    "score": Workload(4, 8, 1, 0, 512, 1, "prompt tok/s", echo=True),
    "choices": Workload(4, 8, 4, 256, 8, 1, "req/s", echo=True),
}
# Other servers need settings of their own for these.
ON_REQUEST = {
    "document": Workload(1, 1, 1, 0, 8000, 32, "prompt tok/s"),
    "crowd": Workload(160, 160, 1, 0, 32, 32, "output tok/s"),
}
WORKLOADS = USUAL | ON_REQUEST


def rate(server, load):
    """0 where the server leaves out the prompt's logprobs."""
    bodies, prompt_tokens = load.bodies(), load.stem_tokens + load.own_tokens
    with ThreadPoolExecutor(load.clients) as pool:
        start = time.perf_counter()
        replies = list(pool.map(partial(complete, server), bodies))
        seconds = time.perf_counter() - start
    assert {reply["usage"]["completion_tokens"] for reply in replies} == {load.output_tokens}
    if load.echo and len(replies[0]["choices"][0]["logprobs"].get("token_logprobs", [])) <= prompt_tokens:
        return 0
    worth = {"output tok/s": load.output_tokens, "prompt tok/s": prompt_tokens, "req/s": 1}
    return len(bodies) * worth[load.unit] / seconds


def main(
    urls: list[str],
    rounds: int = 3,
    only: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(WORKLOADS)}.")] = None,
    shrink: Annotated[int, typer.Option(min=1, help="Divide all lengths by this, for a large model.")] = 1,
):
    if unknown := set(only or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"there is no workload {min(unknown)}", param_hint="--only")
    servers = [Router(url, timeout=PATIENCE_SECONDS) for url in urls]
    for server in servers:
        rate(server, Workload(2, 2, 1, 0, 16, 4, "req/s"))  # whatever it does on first use is not timed
    print(f"{'':22}", *(f"{url:>24}" for url in urls))
    for name in only or USUAL:
        load = WORKLOADS[name].shrunk(shrink)
        rates = [[rate(server, load) for server in servers] for _ in range(rounds)]
        medians = map(statistics.median, zip(*rates, strict=True))
        print(f"{name:9}{load.unit:13}", *(f"{median:24.2f}" for median in medians), flush=True)


if __name__ == "__main__":
    typer.run(main)
