"""`logitline worker`. torch and Numba are imported only once the arguments are known to be good."""

import gc
import os
from typing import Annotated, Literal

import typer

from logitline_protocol.engine import LoadError
from logitline_protocol.host import serve
from logitline_protocol.machine import blaming_memory_limits, usable_threads
from logitline_protocol.options import (
    AllowUnauthenticated,
    ExitWithStdin,
    Listen,
    exit_on_setup_error,
    open_listener,
)
from logitline_worker.progress import report

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _count(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=1, metavar="N", help=text)
    return option


@app.command()
def worker(
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")],
    listen: Listen = "stdio",
    allow_unauthenticated: AllowUnauthenticated = False,
    exit_with_stdin: ExitWithStdin = False,
    threads: Annotated[int | None, _count("Kernel threads. Default: one for each usable core.")] = None,
    cpus: Annotated[str | None, typer.Option(metavar="0,1", help="Run on these cores only.")] = None,
    slots: Annotated[
        int | None, _count("Sequences that run at once; more are queued. Default: 64, or 256 on CUDA.")
    ] = None,
    context: Annotated[
        int | None, _count("Longest sequence. Default: the model's, if the cache holds it.")
    ] = None,
    kv_tokens: Annotated[
        int | None, _count("Size of the KV cache. Default: from the memory at hand.")
    ] = None,
    step_tokens: Annotated[int | None, _count("Prompt tokens in one step.")] = None,
    speculation: Annotated[bool, typer.Option(help="Draft tokens from the request's own ids.")] = True,
    draft_model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A small model with the same tokenizer, to draft tokens."),
    ] = None,
    weight_version: Annotated[
        str, typer.Option(help="The name that replies give these weights.")
    ] = "default",
    device: Annotated[str, typer.Option(help="auto (the CPU), cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[
        Literal["float32", "int16", "bfloat16", "float16"] | None,
        typer.Option(help="The compute type: float32 or int16 on the CPU, any float on CUDA."),
    ] = None,
    processor: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SPEC", help="Register module:Class or file.py:Class.")
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit of the model on the hub.", show_default="main")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="Take the tokenizer from this name or folder.")
    ] = None,
) -> None:
    """Run one replica of a model, speaking the line protocol."""
    with exit_on_setup_error(), blaming_memory_limits():
        listener = open_listener(listen, allow_unauthenticated, exit_with_stdin)
        cores = _take_cores(cpus)
        specs = _processor_specs(processor or [])
        # The kernels have their own threads, and idle pools would only compete with them.
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
        gc.disable()  # The imports leave next to no garbage, and looking for it would take half a second.
        from logitline_worker.backends.devices import open_backend
        from logitline_worker.checkpoint.checkpoint import Checkpoint
        from logitline_worker.engine.worker import Settings, Worker
        from logitline_worker.sampling.processors import load_processors

        gc.freeze()
        gc.enable()
        draft = Checkpoint(draft_model, report) if draft_model else None
        settings = Settings(
            slots, context, kv_tokens, step_tokens, speculation, weight_version, load_processors(specs), draft
        )
        checkpoint = Checkpoint(model, report, revision, tokenizer)
        engine = Worker(
            checkpoint, open_backend(device, dtype, threads or cores, checkpoint.is_quantized), settings
        )
    # A full collection would otherwise walk all of torch and Numba in the middle of a step.
    gc.collect()
    gc.freeze()
    serve(engine, listener)


def _take_cores(cpus: str | None) -> int:
    if cpus and hasattr(os, "sched_setaffinity"):
        try:
            os.sched_setaffinity(0, map(int, cpus.split(",")))
        except (ValueError, OverflowError, OSError):
            raise LoadError(f"--cpus must list cores of this machine, as in 0,1, not {cpus!r}") from None
    return usable_threads()


def _processor_specs(arguments: list[str]) -> dict[str, str]:
    for argument in arguments:
        if "=" not in argument:
            raise LoadError(f"--processor must be NAME=module:Class, not {argument!r}")
    return dict(argument.split("=", 1) for argument in arguments)
