"""`logitline compare`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from logitline.cli import client_options as shared
from logitline.tools.files.layout import Layout

_MODEL = "A server's URL, a hub name, a folder, a GGUF file, an adapter or a TOML config."
_ADAPTER = "An adapter on the {} model: a name of its server or config, or a folder."


def compare(
    base: Annotated[str, Argument(metavar="BASE", help=_MODEL)],
    other: Annotated[str, Argument(metavar="OTHER", help="The model that changed, named in the same way.")],
    source: shared.Sources,
    base_lora: Annotated[str | None, Option(metavar="NAME|PATH", help=_ADAPTER.format("base"))] = None,
    lora: Annotated[str | None, Option(metavar="NAME|PATH", help=_ADAPTER.format("other"))] = None,
    top_k: Annotated[int, Option(min=1, help="Tokens of each position that KL is computed from.")] = 256,
    moved: Annotated[int, Option(min=1, help="How many of the positions that moved most are listed.")] = 10,
    as_json: shared.Json = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also draw a .png, .svg or .pdf.")] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Keep each token's figures here, and resume from them.")
    ] = None,
    field: shared.Field = "compared",
    columns: shared.Columns = None,
    turns: shared.Turns = "last",
    stride: shared.Stride = None,
    window: shared.WindowSize = None,
    input_format: shared.InputFormat = None,
    delimiter: shared.Delimiter = None,
    skip_rows: shared.SkipRows = 0,
    no_quotes: shared.NoQuotes = False,
    concurrency: shared.Concurrency = 8,
    retry_seconds: shared.RetrySeconds = 120,
    api_key: shared.ApiKey = None,
    other_api_key: Annotated[str | None, Option(help="The second server's token, if it differs.")] = None,
) -> None:
    """Say what a quantization, an adapter or a checkpoint changed. Exits with 1 if a row is bad."""
    with shared.crashes_exit_with_2():
        from logitline.tools.compare import run as comparing
        from logitline.tools.compare.models import Named
        from logitline.tools.compare.report import show
        from logitline.tools.score.options import Options, read_columns
        from logitline.tools.score.run import Run

        options = Options(
            field=field, top_k=top_k, columns=read_columns(columns), turns=turns, stride=stride, window=window
        )
        layout = Layout(
            format=input_format, delimiter=delimiter, skip_rows=skip_rows, has_quotes=not no_quotes
        )
        run = Run(
            sources=source, layout=layout, options=options, concurrency=concurrency, patience=retry_seconds
        )
        models = Named(base, base_lora, api_key), Named(other, lora, other_api_key or api_key)
        report = asyncio.run(comparing.compare(run, *models, target=output, plot=plot, moved=moved))
    (shared.print_json if as_json else show)(report)
    raise typer.Exit(1 if report.bad_rows else 0)
