"""`logitline score`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from logitline.cli.client_options import (
    DEFAULT_URL,
    ApiKey,
    Delimiter,
    InputFormat,
    OwnConfig,
    OwnModel,
    RetrySeconds,
    ServerUrl,
    SkipRows,
    check_one_place,
    crashes_exit_with_2,
)
from logitline.tools.files.layout import Layout


def score(
    source: Annotated[
        list[Path], Argument(metavar="IN...", help="JSONL, JSON, CSV, TSV or Parquet files, or - for stdin.")
    ],
    target: Annotated[Path, Argument(metavar="OUT.jsonl", help="Resumed if it was interrupted.")],
    url: ServerUrl = None,
    model: OwnModel = None,
    config: OwnConfig = None,
    lora: Annotated[
        str | None,
        Option(
            metavar="NAME|PATH", help="Score under an adapter of the server or config, or in this folder."
        ),
    ] = None,
    top_k: Annotated[int, Option(min=0, help="Also write so many alternatives for each token.")] = 0,
    temperature: Annotated[float, Option(min=1e-3, max=1e3, help="Divide the logits by this.")] = 1.0,
    field: Annotated[str, Option(help="The name of the field that is added to each row.")] = "logprobs",
    concurrency: Annotated[int, Option(min=1, help="Rows that are scored at once.")] = 32,
    retry_seconds: RetrySeconds = 120,
    api_key: ApiKey = None,
    input_format: InputFormat = None,
    delimiter: Delimiter = None,
    skip_rows: SkipRows = 0,
) -> None:
    """Write per-token logprobs, their sum and the perplexity for each row. Exits with 1 if a row is bad."""
    check_one_place(url, model, config)
    with crashes_exit_with_2():
        from logitline.tools.score.backends import embedded, remote
        from logitline.tools.score.output import Options
        from logitline.tools.score.run import score_file

        backend = (
            embedded(model, config, lora) if model or config else remote(url or DEFAULT_URL, api_key, lora)
        )
        options = Options(field=field, top_k=top_k, temperature=temperature)
        layout = Layout(format=input_format, delimiter=delimiter, skip_rows=skip_rows)
        bad = asyncio.run(
            score_file(
                source,
                target,
                backend,
                options,
                concurrency=concurrency,
                patience=retry_seconds,
                layout=layout,
            )
        )
    raise typer.Exit(1 if bad else 0)
