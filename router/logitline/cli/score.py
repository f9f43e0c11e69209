"""`logitline score`."""

import asyncio
import traceback
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from logitline.cli.client_options import DEFAULT_URL, ApiKey
from logitline.errors import StartupError


def score(
    source: Annotated[
        Path, Argument(metavar="IN.jsonl", help="Rows with text, prompt and continuation, or messages.")
    ],
    target: Annotated[Path, Argument(metavar="OUT.jsonl", help="Resumed if it was interrupted.")],
    url: Annotated[
        str | None, Option(help="Score on this logitline server.", show_default=DEFAULT_URL)
    ] = None,
    model: Annotated[str | None, Option(help="Load this model here instead of using a server.")] = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="Run the replicas of this TOML file instead of using a server."),
    ] = None,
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
    retry_seconds: Annotated[
        float, Option(min=0, help="How long to wait for a busy or absent server.")
    ] = 120,
    api_key: ApiKey = None,
) -> None:
    """Write per-token logprobs, their sum and the perplexity for each row. Exits with 1 if a row is bad."""
    if url and (model or config):
        raise StartupError(
            "give either --url, to use a server, or --model or --config, to run the model here"
        )
    try:
        from logitline.tools.score.backends import embedded, remote
        from logitline.tools.score.output import Options
        from logitline.tools.score.run import score_file

        backend = (
            embedded(model, config, lora) if model or config else remote(url or DEFAULT_URL, api_key, lora)
        )
        options = Options(field=field, top_k=top_k, temperature=temperature)
        bad = asyncio.run(
            score_file(source, target, backend, options, concurrency=concurrency, patience=retry_seconds)
        )
    except (StartupError, KeyboardInterrupt):
        raise
    except BaseException as error:  # Python would exit with 1, which says that the output is complete.
        traceback.print_exc()
        raise StartupError(f"stopped by {type(error).__name__}. Run the same command to resume.") from None
    raise typer.Exit(1 if bad else 0)
