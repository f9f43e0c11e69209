"""The `fake-engine` command."""

import time
from pathlib import Path
from typing import Annotated, cast, get_args

from typer import Option

from logitline_protocol.fake.faults import Fault, FaultyListener, PoisonedEngine
from logitline_protocol.fake.model import FINGERPRINT, VOCAB
from logitline_protocol.host import serve
from logitline_protocol.lines import Feature, LogprobSupport, Ready
from logitline_protocol.options import (
    AllowUnauthenticated,
    ExitWithStdin,
    Listen,
    SetupError,
    exit_on_setup_error,
    open_listener,
)

_ALL_FEATURES = ",".join(get_args(Feature))


def fake_engine(
    listen: Listen = "stdio",
    allow_unauthenticated: AllowUnauthenticated = False,
    exit_with_stdin: ExitWithStdin = False,
    slots: Annotated[int, Option(min=0, help="Batch slots; 0 runs one request at a time.")] = 16,
    ctx: Annotated[int, Option("--ctx", "--context", min=1, help="Context length.")] = 8192,
    vocab: Annotated[int, Option(min=1, help="Vocabulary size.")] = VOCAB,
    logprobs: Annotated[LogprobSupport, Option(help="Which tokens can have logprobs.")] = "all",
    max_top: Annotated[int, Option(min=0, help="Most alternatives at a position.")] = 1024,
    features: Annotated[str, Option(help="Features to declare, with commas between.")] = _ALL_FEATURES,
    processors: Annotated[str, Option(help="Processor names to declare, with commas between.")] = "",
    fingerprint: Annotated[str, Option(help="Stands for the weights: it changes every value.")] = FINGERPRINT,
    model: Annotated[str, Option(help="Model name to declare.")] = "",
    weight_version: Annotated[str, Option(help="Weight version to declare.")] = "default",
    step_delay: Annotated[float, Option(min=0, help="Seconds that each step takes.")] = 0.0,
    start_delay: Annotated[float, Option(min=0, help="Seconds before the first READY.")] = 0.0,
    step_tokens: Annotated[int, Option(min=1, help="Prompt tokens of a slot that one step takes.")] = 256,
    cache_pages: Annotated[int, Option(min=0, help="Size of the prefix cache, in pages of 16 ids.")] = 4096,
    fault: Annotated[Fault | None, Option(help="Misbehave in this way.")] = None,
    fault_after: Annotated[int, Option(min=0, help="Slot lines to send properly before the fault.")] = 0,
    fault_once: Annotated[
        Path | None, Option(help="Misbehave only if this file does not exist, and create it.")
    ] = None,
    poison: Annotated[int | None, Option(help="Die when a prompt holds this token id.")] = None,
    tokenizer: Annotated[str, Option(help="Digest of a tokenizer to declare.")] = "",
    end_ids: Annotated[str, Option(help="End ids to declare, with commas between.")] = "",
    script: Annotated[
        Path | None, Option(help='Replies to give, as JSON: a list of {"after": ids, "reply": ids}.')
    ] = None,
    routing: Annotated[str, Option(help="LAYERS,K of a mixture of experts, for the feature `experts`.")] = "",
    read_delay: Annotated[
        float, Option(min=0, help="Seconds that reading weights or an adapter takes.")
    ] = 0.0,
) -> None:
    """Run an engine without a model, whose tokens and logprobs are a hash of its inputs."""
    declared = frozenset(features.split(",")) - {"", *([] if routing else ["experts"])}
    with exit_on_setup_error():
        if unknown := declared.difference(get_args(Feature)):
            raise SetupError(f"--features has {min(unknown)!r}, which is not one of {_ALL_FEATURES}")
        ends = _numbers(end_ids, "--end-ids must list token ids, as in 0,2")
        shape = _numbers(routing, "--routing must be two numbers, as in 4,2")
        listener = open_listener(listen, allow_unauthenticated, exit_with_stdin)
    ready = Ready(
        slots=slots,
        ctx=ctx,
        vocab=vocab,
        logprobs=logprobs,
        max_top=max_top,
        features=cast(frozenset[Feature], declared),
        processors=frozenset(processors.split(",")) - {""},
        fingerprint=fingerprint,
        model=model,
        weight_version=weight_version,
        tokenizer=tokenizer,
        end_ids=ends,
        routing=shape,
    )
    engine = PoisonedEngine(
        ready,
        step_delay=step_delay,
        step_tokens=step_tokens,
        cache_pages=cache_pages,
        script=script,
        read_delay=read_delay,
    )
    engine.poison = poison
    time.sleep(start_delay)
    serve(engine, FaultyListener(listener, fault, fault_after, fault_once) if fault else listener)


def _numbers(text: str, rule: str) -> tuple[int, ...]:
    words = [word for word in text.split(",") if word]
    if not all(map(str.isdecimal, words)):
        raise SetupError(f"{rule}, not {text!r}")
    return tuple(map(int, words))
