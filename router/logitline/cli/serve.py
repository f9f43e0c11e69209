"""`logitline serve`: from flags and a file to one config."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import typer

from logitline.config import DEFAULT_MODEL, Config, load_config, with_environment
from logitline.config.loading import parse_config
from logitline.config.schema import ExpertsForm, PauseName
from logitline.errors import StartupError


def _local(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Local workers", **options)


def _chat(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Chat", **options)


def _training(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Adapters and training", **options)


def serve(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A Hugging Face name or a folder, of a model or an adapter; a GGUF file, or NAME:Q4_K_M.",
            show_default=DEFAULT_MODEL,
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A TOML file, read again when it changes. Flags override it."),
    ] = None,
    host: Annotated[str | None, typer.Option(help="The address to bind.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(help="0 takes a free port.", show_default="8000")] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in the API.")] = None,
    model_alias: Annotated[
        list[str] | None, typer.Option(help="A further name in the API. Repeatable.", metavar="NAME")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(help="Require this bearer token. Prefer LOGITLINE_API_KEY.")
    ] = None,
    admin_key: Annotated[
        str | None, typer.Option(help="The token for administration. Prefer LOGITLINE_ADMIN_KEY.")
    ] = None,
    replicas: Annotated[
        int | None, _local("How many. They divide the cores.", min=1, show_default="1")
    ] = None,
    tensor_parallel: Annotated[
        int | None, _local("Split each over so many processes, with the same bits.", min=1, show_default="1")
    ] = None,
    threads: Annotated[int | None, _local("Cores for each.", min=1)] = None,
    slots: Annotated[int | None, _local("Sequences that each computes at once.", min=1)] = None,
    context: Annotated[int | None, _local("A context shorter than the model's.", min=1)] = None,
    kv_tokens: Annotated[int | None, _local("The size of each one's KV cache.", min=1)] = None,
    device: Annotated[Literal["auto", "cpu", "cuda"] | None, _local("auto is the CPU.")] = None,
    gpus: Annotated[str | None, _local("One process on each of these GPUs.", metavar="0,1")] = None,
    dtype: Annotated[
        Literal["float32", "int16", "bfloat16", "float16"] | None,
        _local("The compute type: float32 or int16 on the CPU, any float on CUDA."),
    ] = None,
    draft_model: Annotated[
        str | None, _local("A small model with the same tokenizer, to draft tokens.", metavar="NAME")
    ] = None,
    processor: Annotated[
        list[str] | None, _local("Register a logit processor. Repeatable.", metavar="NAME=module:Class")
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit of the model on the hub.", show_default="main")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="Take the tokenizer and chat template from this name or folder.")
    ] = None,
    sampling_defaults: Annotated[
        Literal["openai", "model"] | None,
        typer.Option(help="model takes them from generation_config.json.", show_default="openai"),
    ] = None,
    response_template: Annotated[
        str | None,
        _chat("How replies mark calls and reasoning: a format or a JSON file.", metavar="NAME|FILE"),
    ] = None,
    separate_reasoning: Annotated[
        bool | None, _chat("Whether reasoning gets its own field by default.")
    ] = None,
    template_date: Annotated[str | None, _chat("The chat template's today.", metavar="YYYY-MM-DD")] = None,
    lora: Annotated[
        list[str] | None, _training("Serve a PEFT adapter. Repeatable.", metavar="NAME=PATH")
    ] = None,
    pause_mode: Annotated[
        PauseName | None, _training("What a pause without a mode does to running requests.")
    ] = None,
    routed_experts: Annotated[
        ExpertsForm | None, _training("Give every reply its experts, in the form of this server.")
    ] = None,
) -> None:
    """Serve a model over HTTP, on workers that this command starts or that a config file names."""
    top = _given(model=model, host=host, port=port, served_model_name=served_model_name)
    top |= _given(api_key=api_key, admin_key=admin_key, revision=revision, tokenizer=tokenizer)
    top |= _given(sampling_defaults=sampling_defaults, response_template=response_template)
    top |= _given(separate_reasoning=separate_reasoning, template_date=template_date)
    top |= _given(pause_mode=pause_mode, routed_experts=routed_experts)
    adapters = _adapters(lora or [])
    local = _given(count=replicas, threads=threads, slots=slots, context=context, kv_tokens=kv_tokens)
    local |= _given(device=device, gpus=gpus and _gpu_list(gpus), dtype=dtype, draft_model=draft_model)
    local |= _given(tensor_parallel=tensor_parallel)
    processors = dict(map(_processor, processor or ()))

    def read() -> Config:
        base = Config() if config is None else load_config(config)
        merged = overridden(base, top | {"lora": base.lora | adapters}, local, processors)
        if model_alias:
            merged = overridden(merged, {"served_model_name": [*merged.model_names, *model_alias]}, {}, {})
        return with_environment(merged)

    from logitline.server import run

    run(read, config)


def overridden(
    config: Config, top: dict[str, Any], local: dict[str, Any], processors: dict[str, str]
) -> Config:
    """Flags go through the same validation as the file."""
    document = msgspec.to_builtins(config) | top
    document["processors"] |= processors
    if local:
        groups = zip(config.replicas, document["replicas"], strict=True)
        tables = [table for group, table in groups if group.is_local]
        if len(tables) != 1:
            raise StartupError(
                f"flags for local workers need one [[replicas]] table of local workers, not {len(tables)}"
            )
        tables[0] |= local
    return parse_config(document)


def _given(**flags: object) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _gpu_list(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise StartupError(f"--gpus takes numbers such as 0,1, not {text!r}") from None


def _adapters(flags: list[str]) -> dict[str, str]:
    adapters = {}
    for text in flags:
        name, _, path = text.partition("=")
        if not (name and path):
            raise StartupError(f"--lora takes NAME=PATH, not {text!r}")
        if name in adapters:
            raise StartupError(f"--lora names {name!r} twice")
        adapters[name] = path
    return adapters


def _processor(text: str) -> tuple[str, str]:
    name, _, spec = text.partition("=")
    if not (name and spec):
        raise StartupError(f"--processor takes NAME=module:Class or NAME=file.py:Class, not {text!r}")
    return name, spec
