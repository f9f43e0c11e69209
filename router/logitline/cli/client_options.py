"""The options of the commands that are clients of a server."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer

from logitline.errors import StartupError
from logitline.tools.files.layout import Format

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Argument(help="Any OpenAI-compatible server, with or without /v1.")]
ApiKey = Annotated[str | None, typer.Option(envvar="LOGITLINE_API_KEY", help="The server's bearer token.")]
Model = Annotated[str | None, typer.Option(help="The model to ask for.", show_default="the first listed")]
Chat = Annotated[bool, typer.Option("--chat", help="Use /v1/chat/completions instead of /v1/completions.")]
Seed = Annotated[
    int | None,
    typer.Option(help="Decides the prompts. A repeated seed may find them cached.", show_default="random"),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def _one_character(text: str | None) -> str | None:
    text = "\t" if text in ("\\t", "tab") else text
    if text is not None and not (len(text) == 1 and text.isascii() and text not in '"\r\n'):
        raise typer.BadParameter("give one character, such as ';', or `tab`")
    return text


# For the commands that work through a data set.
ServerUrl = Annotated[str | None, typer.Option(help="Use this logitline server.", show_default=DEFAULT_URL)]
OwnModel = Annotated[str | None, typer.Option(help="Load this model here instead of using a server.")]
OwnConfig = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Run the replicas of this TOML file instead of using a server."),
]
RetrySeconds = Annotated[float, typer.Option(min=0, help="How long to wait for a busy or absent server.")]
InputFormat = Annotated[
    Format | None, typer.Option("--format", help="The input's format.", show_default="by its name, or jsonl")
]
Delimiter = Annotated[
    str | None,
    typer.Option(
        callback=_one_character, help="What separates the cells of a CSV file.", show_default="a comma"
    ),
]
NoQuotes = Annotated[bool, typer.Option("--no-quotes", help="Quotation marks in a CSV file are text.")]
SkipRows = Annotated[int, typer.Option(min=0, help="Rows above the header of a CSV file.")]

# For those that score it.
Sources = Annotated[
    list[Path],
    typer.Argument(metavar="IN...", help="JSONL, JSON, CSV, TSV or Parquet files, or - for stdin."),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="FIELD=NAME", help="Read a field from this column, as in prompt=question."
    ),
]
Turns = Annotated[Literal["last", "all"], typer.Option(help="Which of the assistant's turns are scored.")]
Stride = Annotated[int | None, typer.Option(min=1, help="Score in windows that begin so many tokens apart.")]
WindowSize = Annotated[
    int | None, typer.Option("--window", min=2, help="A window's tokens.", show_default="the model's context")
]
Concurrency = Annotated[int, typer.Option(min=1, help="Rows that are scored at once.")]
Field = Annotated[str, typer.Option(help="The name of the field that is added to each row.")]


def check_one_place(url: str | None, model: str | None, config: Path | None) -> None:
    if url and (model or config):
        raise StartupError(
            "give either --url, to use a server, or --model or --config, to run the model here"
        )


@contextmanager
def crashes_exit_with_2() -> Iterator[None]:
    """Python would exit with 1, which says that the output is complete."""
    try:
        yield
    except (StartupError, KeyboardInterrupt):
        raise
    except BaseException as error:
        traceback.print_exc()
        raise StartupError(f"stopped by {type(error).__name__}. Run the same command to resume.") from None


def print_json(report: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(report)).decode())
