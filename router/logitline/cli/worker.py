import os
import sys

import typer

PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}


def worker(context: typer.Context) -> None:
    """Run one replica of a model, for routers to connect to."""
    os.execv(sys.executable, [sys.executable, "-P", "-m", "logitline_worker", *context.args])
