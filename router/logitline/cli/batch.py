"""`logitline batch`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from logitline.cli.client_options import (
    DEFAULT_URL,
    ApiKey,
    InputFormat,
    OwnConfig,
    OwnModel,
    RetrySeconds,
    ServerUrl,
    check_one_place,
    crashes_exit_with_2,
)
from logitline.tools.files.layout import Layout


def batch(
    sources: Annotated[
        list[Path], Argument(metavar="IN...", help="Rows with custom_id, url and body, or - for stdin.")
    ],
    target: Annotated[Path, Argument(metavar="OUT.jsonl", help="Resumed if it was interrupted.")],
    url: ServerUrl = None,
    model: OwnModel = None,
    config: OwnConfig = None,
    seed: Annotated[
        int, Option(min=0, max=2**63 - 1, help="With its custom_id, it gives a seed to a row that has none.")
    ] = 0,
    ignore_model: Annotated[
        bool, Option("--ignore-model", help="Use the served model, whichever a row names.")
    ] = False,
    concurrency: Annotated[int, Option(min=1, help="Rows that are open at once.")] = 128,
    retry_seconds: RetrySeconds = 120,
    api_key: ApiKey = None,
    input_format: InputFormat = None,
) -> None:
    """Run a file in OpenAI's batch format, and write the results in order. Exits with 1 if a row is bad."""
    check_one_place(url, model, config)
    with crashes_exit_with_2():
        from logitline.tools.backends import open_backend
        from logitline.tools.batch.rows import Options
        from logitline.tools.batch.run import run_batch

        # A reply says nothing until it is complete, which may take hours.
        backend = open_backend(url or DEFAULT_URL, api_key, model, config, silence=None)
        run = run_batch(
            sources,
            target,
            backend,
            Options(seed=seed, ignore_model=ignore_model),
            layout=Layout(format=input_format),
            concurrency=concurrency,
            patience=retry_seconds,
        )
        bad = asyncio.run(run)
    raise typer.Exit(1 if bad else 0)
