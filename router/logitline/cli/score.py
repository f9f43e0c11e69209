"""`logitline score`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from logitline.cli.client_options import (
    DEFAULT_URL,
    ApiKey,
    Columns,
    Concurrency,
    Delimiter,
    Field,
    InputFormat,
    NoQuotes,
    OwnConfig,
    OwnModel,
    RetrySeconds,
    ServerUrl,
    SkipRows,
    Sources,
    Stride,
    Turns,
    WindowSize,
    check_one_place,
    crashes_exit_with_2,
    print_json,
)
from logitline.tools.files.layout import Layout


def score(
    source: Sources,
    target: Annotated[
        Path, Argument(metavar="OUT", help="JSONL or .parquet. Resumed if it was interrupted.")
    ],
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
    field: Field = "logprobs",
    columns: Columns = None,
    turns: Turns = "last",
    stride: Stride = None,
    window: WindowSize = None,
    concurrency: Concurrency = 32,
    retry_seconds: RetrySeconds = 120,
    api_key: ApiKey = None,
    input_format: InputFormat = None,
    delimiter: Delimiter = None,
    skip_rows: SkipRows = 0,
    no_quotes: NoQuotes = False,
    as_json: Annotated[bool, Option("--json", help="Also print the summary as JSON, on stdout.")] = False,
) -> None:
    """Write per-token logprobs, their sum and the perplexity for each row. Exits with 1 if a row is bad."""
    check_one_place(url, model, config)
    with crashes_exit_with_2():
        from logitline.tools.score.backends import embedded, remote
        from logitline.tools.score.options import Options, read_columns
        from logitline.tools.score.run import Run, score_files

        backend = (
            embedded(model, config, lora) if model or config else remote(url or DEFAULT_URL, api_key, lora)
        )
        options = Options(
            field=field,
            top_k=top_k,
            temperature=temperature,
            columns=read_columns(columns),
            turns=turns,
            stride=stride,
            window=window,
        )
        layout = Layout(
            format=input_format, delimiter=delimiter, skip_rows=skip_rows, has_quotes=not no_quotes
        )
        run = Run(
            sources=source, layout=layout, options=options, concurrency=concurrency, patience=retry_seconds
        )
        summary = asyncio.run(score_files(run, target, backend))
    if as_json:
        print_json(summary)
    raise typer.Exit(1 if summary.bad_rows else 0)
