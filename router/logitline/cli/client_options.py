"""The options of the commands that are clients of a server."""

from typing import Annotated

import msgspec
import typer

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


def print_json(report: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(report)).decode())
