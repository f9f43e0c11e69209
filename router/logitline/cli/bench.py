"""`logitline bench`."""

import asyncio
import secrets
from typing import Annotated, Any

import msgspec
import typer
from typer import Option

from logitline.cli.client_options import DEFAULT_URL, ApiKey, Chat, Json, Model, Seed, Url, print_json
from logitline.errors import StartupError


def bench(
    url: Url = DEFAULT_URL,
    requests: Annotated[int, Option(min=1, help="How many to time.")] = 64,
    concurrency: Annotated[int, Option(min=1, help="The most that are open at once.")] = 16,
    rate: Annotated[
        float | None,
        Option(min=0.001, help="Random arrivals, at this mean a second.", show_default="at once"),
    ] = None,
    prompt_tokens: Annotated[int, Option(min=1, help="Words in a prompt, each about one token.")] = 128,
    shared_prefix: Annotated[int, Option(min=0, help="How many of them all prompts start with.")] = 0,
    max_tokens: Annotated[int, Option(min=1, help="Tokens in a reply.")] = 64,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 1.0,
    logprobs: Annotated[
        int | None, Option(min=0, help="Ask for logprobs, with so many alternatives.")
    ] = None,
    extra: Annotated[str, Option(metavar="JSON", help="More request fields; null removes one.")] = "{}",
    chat: Chat = False,
    model: Model = None,
    api_key: ApiKey = None,
    seed: Seed = None,
    json: Json = False,
) -> None:
    """Measure a server's throughput and latency. Exits with 1 if a request fails."""
    from logitline.progress import counting
    from logitline.tools.bench import Report, Workload, run, show
    from logitline.tools.client import connect, failures_are_fatal

    if shared_prefix > prompt_tokens:
        raise StartupError("--shared-prefix cannot be more than --prompt-tokens")
    try:
        fields = msgspec.json.decode(extra, type=dict[str, Any])
    except ValueError as error:
        raise StartupError(f"--extra must be a JSON object: {error}") from None

    async def measure() -> Report:
        async with connect(url, api_key) as client:
            workload = Workload(
                model=model or await client.first_model(),
                requests=requests,
                concurrency=concurrency,
                rate=rate,
                prompt_tokens=prompt_tokens,
                shared_prefix=shared_prefix,
                max_tokens=max_tokens,
                temperature=temperature,
                logprobs=logprobs,
                chat=chat,
                seed=secrets.randbelow(10**9) if seed is None else seed,
                extra=fields,
            )
            with counting("requests", requests) as count:
                return await run(client, workload, count)

    with failures_are_fatal():
        report = asyncio.run(measure())
    (print_json if json else show)(report)
    raise typer.Exit(1 if report.failed else 0)
