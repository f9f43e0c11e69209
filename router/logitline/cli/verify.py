"""`logitline verify`."""

import asyncio
import secrets
from typing import Annotated

import typer
from typer import Option

from logitline.cli.client_options import DEFAULT_URL, ApiKey, Chat, Json, Model, Seed, Url, print_json


def verify(
    url: Url = DEFAULT_URL,
    prompts: Annotated[int, Option(min=1, help="How many prompts go through every check.")] = 3,
    max_tokens: Annotated[int, Option(min=1, help="Tokens in a reply.")] = 48,
    concurrency: Annotated[int, Option(min=2, help="Requests at once in the check under load.")] = 12,
    tolerance: Annotated[float, Option(min=0, help="The largest gap, in nats, that is not drift.")] = 0.0,
    chat: Chat = False,
    model: Model = None,
    api_key: ApiKey = None,
    seed: Seed = None,
    json: Json = False,
) -> None:
    """Check whether a server's tokens and logprobs drift. Exits with 1 if they do."""
    from logitline.progress import counting
    from logitline.tools.client import connect, failures_are_fatal
    from logitline.tools.verify import Report, Settings, Verifier, show

    async def check() -> Report:
        async with connect(url, api_key) as client:
            settings = Settings(
                model=model or await client.first_model(),
                prompts=prompts,
                max_tokens=max_tokens,
                concurrency=concurrency,
                tolerance=tolerance,
                chat=chat,
                seed=secrets.randbelow(10**9) if seed is None else seed,
            )
            with counting("prompts", prompts) as count:
                return await Verifier(client, settings).run(count)

    with failures_are_fatal():
        report = asyncio.run(check())
    (print_json if json else show)(report)
    raise typer.Exit(1 if report.drift else 0)
