"""`logitline worker`. torch and Numba are imported only once the arguments are known to be good."""

import gc
import os
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any, Literal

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
    watch_stdin,
)
from logitline_worker.backends.group.launch import Place, Processes
from logitline_worker.engine.collector import settle_collector
from logitline_worker.progress import report

_MOST_RANKS = 256
_SHARE_OF_THE_LEASE = 0.8  # after which a group gives a rank up, so that it has ended within the lease

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _count(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=1, metavar="N", help=text)
    return option


def _group(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Tensor parallelism", **options)


@app.command()
def worker(
    invocation: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hugging Face name or a folder.")],
    listen: Listen = "stdio",
    allow_unauthenticated: AllowUnauthenticated = False,
    exit_with_stdin: ExitWithStdin = False,
    threads: Annotated[int | None, _count("Kernel threads. Default: one for each usable core.")] = None,
    cpus: Annotated[str | None, typer.Option(metavar="0,1", help="Run on these cores only.")] = None,
    slots: Annotated[int, _count("Sequences that run at once; more are queued. On CUDA, 256.")] = 64,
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
    device: Annotated[
        str,
        typer.Option(help="auto (the CPU), cpu, cuda, cuda:N, or cuda:N,M with a GPU for each rank here."),
    ] = "auto",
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
    tensor_parallel: Annotated[
        int, _group("Split the model over so many processes, the ranks.", min=1, max=_MOST_RANKS, metavar="N")
    ] = 1,
    nodes: Annotated[int, _group("The machines that the ranks run on.", min=1, metavar="N")] = 1,
    node_rank: Annotated[int, _group("Which of them this is. Routers connect to 0.", min=0, metavar="N")] = 0,
    rendezvous: Annotated[
        str | None,
        _group("Where rank 0 awaits the others, unencrypted.", metavar="HOST:PORT", show_default="loopback"),
    ] = None,
    lease_seconds: Annotated[
        float, _group("A rank that hangs ends the group within this time.", min=1, max=86_400, metavar="S")
    ] = 10.0,
    rank: Annotated[int | None, typer.Option(hidden=True)] = None,  # of a process that another rank starts
) -> None:
    """Run one replica of a model, speaking the line protocol."""
    with ExitStack() as group:
        with exit_on_setup_error(), blaming_memory_limits():
            place = Place.of(tensor_parallel, nodes, node_rank, rendezvous, rank)
            own_device, processes = place.device(device), Processes(place)
            listener = None if place.rank else open_listener(listen, allow_unauthenticated, exit_with_stdin)
            if exit_with_stdin and place.rank:
                watch_stdin()
            cores = _take_cores(cpus)
            specs = _processor_specs(processor or [])
            # The kernels have their own threads, and idle pools would only compete with them.
            os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
            links = group.enter_context(processes.linked())
            own_threads = place.take_cores(threads or cores)
            gc.disable()  # The imports leave next to no garbage, and looking for it would take half a second.
            from logitline_worker.backends.devices import open_backend
            from logitline_worker.backends.group.leader import GroupBackend
            from logitline_worker.checkpoint.checkpoint import Checkpoint
            from logitline_worker.engine.follower import FollowingRank
            from logitline_worker.engine.worker import Settings, Worker
            from logitline_worker.sampling.processors import load_processors

            gc.freeze()
            gc.enable()
            own_backend = partial(open_backend, own_device, dtype, own_threads, ranks_here=len(place.here))
            if listener is None:
                follower = FollowingRank(links[0], model, revision, processes.lose)
                follower.serve(place.rank, place.size, own_backend)
                return
            draft = Checkpoint(draft_model, report) if draft_model else None
            processors = load_processors(specs)
            asked = slots if _was_given(invocation, "slots") else None  # or else the back end decides
            settings = Settings(
                asked, context, kv_tokens, step_tokens, speculation, weight_version, processors, draft
            )
            checkpoint = Checkpoint(model, report, revision, tokenizer)
            backend = own_backend(checkpoint.is_quantized)
            ranks = GroupBackend(backend, links, model, processes.lose) if links else None
            engine = Worker(checkpoint, ranks or backend, settings)
        settle_collector()
        if ranks:
            ranks.watch(_SHARE_OF_THE_LEASE * lease_seconds)
        serve(engine, listener)


def _was_given(invocation: typer.Context, option: str) -> bool:
    source = invocation.get_parameter_source(option)
    return source is not None and source.name != "DEFAULT"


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
