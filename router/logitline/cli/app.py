import io
import os
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

from logitline.cli.batch import batch
from logitline.cli.bench import bench
from logitline.cli.compare import compare
from logitline.cli.score import score
from logitline.cli.serve import serve
from logitline.cli.status import status
from logitline.cli.verify import verify
from logitline.cli.worker import PASS_THROUGH, worker
from logitline.errors import StartupError
from logitline_protocol.fake.cli import fake_engine

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(status)
app.command()(score)
app.command()(batch)
app.command()(compare)
app.command()(verify)
app.command()(bench)
app.command(context_settings=PASS_THROUGH, add_help_option=False)(worker)
app.command("fake-engine")(fake_engine)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("logitline", version("logitline"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve a language model whose tokens and logprobs are the same, bit for bit, in any batch."""


class _Messages(io.FileIO):
    """A stderr that drops what it cannot write, so that a reader who leaves changes no exit code."""

    def write(self, data: Any, /) -> int:
        with suppress(OSError):
            if written := super().write(data):
                return written
        return memoryview(data).nbytes


def main() -> None:
    if sys.stderr is sys.__stderr__:
        file = _Messages(2, "w", closefd=False) if sys.stderr else _Messages(os.devnull, "w")
        encoding = sys.stderr.encoding if sys.stderr else None
        sys.stderr = io.TextIOWrapper(
            io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=True
        )
    try:
        app(prog_name="logitline")
    except StartupError as error:
        print("error:", *str(error).split(), file=sys.stderr)
        raise SystemExit(2) from None
