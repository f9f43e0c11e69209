"""The offline Engine: SGLang's Python interface, with the same bits as the server."""

import os
import random
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, aclosing, nullcontext
from datetime import date
from pathlib import Path
from typing import Any, Self

import msgspec

from logitline.config import Config
from logitline.core.cancellation import in_thread
from logitline.dialects import administration
from logitline.dialects.administration import LoadBody, PauseBody, UnloadBody, UpdateBody
from logitline.dialects.call import Call
from logitline.dialects.labels.decisions import DecisionCall
from logitline.dialects.labels.score import ScoreCall
from logitline.dialects.openai.chat import ChatCall
from logitline.dialects.sglang.generate import GenerateCall
from logitline.dialects.sglang.generate_body import GenerateBody
from logitline.dialects.tokenize import TokenizeBody, tokenize
from logitline.engine import calls
from logitline.engine.runtime import Runtime
from logitline.engine.settings import Adapters, Processors, adapter_paths, engine_config, processor_specs
from logitline.engine.sglang_arguments import worker_keys
from logitline.errors import RequestError, StartupError
from logitline.progress import counting


class Engine:
    """Starts workers and waits until they are ready, or raises StartupError. A bad call raises RequestError.

    `processors` is a list of classes, or maps names to classes or to "module:Class". `lora` maps names to
    adapters' folders. `config` is a config file. `workers` are keys of its [[replicas]] table, such as
    threads, slots, context, device, dtype and draft_model, or arguments of SGLang's Engine, such as tp_size.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        tokenizer_path: str | os.PathLike[str] | None = None,
        replicas: int | None = None,
        processors: Processors = (),
        logprobs_mode: str | None = None,
        config: Config | str | os.PathLike[str] | None = None,
        progress: bool = True,
        random_seed: int | None = None,
        served_model_name: str | Sequence[str] | None = None,
        sampling_defaults: str | None = None,
        response_template: str | os.PathLike[str] | None = None,
        separate_reasoning: bool | None = None,
        template_date: date | str | None = None,
        lora: Adapters | None = None,
        lora_paths: Adapters | None = None,
        **workers: Any,
    ) -> None:
        if tokenizer is not None and tokenizer_path is not None:
            raise StartupError("`tokenizer_path` is another name for `tokenizer`: give only one")
        tokenizer = tokenizer_path if tokenizer is None else tokenizer
        if lora and lora_paths:
            raise StartupError("`lora_paths` is another name for `lora`: give only one")
        adapters = adapter_paths(lora or lora_paths or {})
        if not isinstance(random_seed, int | None):
            raise StartupError(f"`random_seed` takes a whole number, not {random_seed!r}")
        workers = worker_keys({"count": replicas, **workers})
        self._progress = progress
        with ExitStack() as resources:
            folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="logitline-")))
            settings: dict[str, Any] = {
                "model": model_path and os.fspath(model_path),
                "logprobs_mode": logprobs_mode,
            }
            settings |= {"revision": revision, "tokenizer": tokenizer and os.fspath(tokenizer)}
            settings |= {"served_model_name": served_model_name, "sampling_defaults": sampling_defaults}
            settings |= {"separate_reasoning": separate_reasoning, "template_date": template_date}
            settings["response_template"] = response_template and os.fspath(response_template)
            specs = processor_specs(processors, folder)
            self._runtime = Runtime(
                engine_config(config, settings, workers, {"processors": specs, "lora": adapters})
            )
            resources.callback(self._runtime.close)
            self._service = self._runtime.service
            if random_seed is not None:
                self._service.seeds = random.Random(random_seed)
            self._finalize = weakref.finalize(self, resources.pop_all().close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """End the workers. It also happens when the program ends."""
        self._finalize()

    def generate(
        self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **options: Any
    ) -> Any:
        """Takes the fields of POST /generate. Gives a dict, a list of them, or with `stream` an iterator."""
        body = self._generate_body(prompt, sampling_params, input_ids, options)
        if body.stream:
            return self._stream(GenerateCall.read(self._service, body))
        return self._runtime.run(self._generate(body, calls.split_generate(self._service, body)))

    async def async_generate(
        self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **options: Any
    ) -> Any:
        """As `generate`. With `stream`, awaiting it gives an asynchronous iterator."""
        body = self._generate_body(prompt, sampling_params, input_ids, options)
        if body.stream:
            return self._stream_async(await in_thread(GenerateCall.read, self._service, body))
        batch = await in_thread(calls.split_generate, self._service, body)
        return await self._runtime.run_async(self._generate(body, batch))

    def chat(self, messages: Any, tools: Any = None, **options: Any) -> Any:
        """Takes the fields of POST /v1/chat/completions. Gives its reply, or with `stream` an iterator."""
        call = self._read(ChatCall, {"messages": messages, "tools": tools, **options})
        return self._stream(call) if call.stream else self._runtime.run(calls.complete(self._service, call))

    async def async_chat(self, messages: Any, tools: Any = None, **options: Any) -> Any:
        """As `chat`. With `stream`, awaiting it gives an asynchronous iterator."""
        call = await in_thread(self._read, ChatCall, {"messages": messages, "tools": tools, **options})
        if call.stream:
            return self._stream_async(call)
        return await self._runtime.run_async(calls.complete(self._service, call))

    def score(self, query: Any, items: Any, label_token_ids: Any, **options: Any) -> Any:
        """Takes the fields of POST /v1/score, and gives its `scores`."""
        fields = {"query": query, "items": items, "label_token_ids": label_token_ids, **options}
        return self._complete(ScoreCall, fields)["scores"]

    def decide(self, input: Any, questions: Any, **options: Any) -> Any:
        """Takes the fields of POST /v1/decisions, and gives its reply."""
        return self._complete(DecisionCall, {"input": input, "questions": questions, **options})

    async def async_post(self, path: str, body: dict[str, Any]) -> Any:
        """Takes the body of any route that runs the model, and gives the reply as the server does."""
        if path not in calls.DIALECTS:
            raise RequestError(f"`path` is one of {', '.join(calls.DIALECTS)}.", param="path", status=404)
        call = await in_thread(self._read, calls.DIALECTS[path], body)
        if call.stream:
            raise RequestError("`stream`: This method gives whole replies.", param="stream")
        return msgspec.json.decode(await self._runtime.run_async(calls.complete_as_json(self._service, call)))

    def tokenize(self, prompt: str | None = None, **options: Any) -> list[int]:
        """Takes the fields of POST /tokenize, and gives its `tokens`."""
        body = calls.read_body(self._service, TokenizeBody, {"prompt": prompt, **options})
        return tokenize(self._service, body).tokens

    def flush_cache(self) -> None:
        self._runtime.run(self._service.fleet.flush())

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], weight_version: str | None = None, **options: Any
    ) -> str:
        """Takes the fields of POST /update_weights_from_disk, and gives the new `weight_version`."""
        fields = {"model_path": model_path, "weight_version": weight_version, **options}
        body = calls.read_body(self._service, UpdateBody, fields)
        return self._runtime.run(administration.update(self._service, body.model_path, body))[0]

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], pinned: bool = False
    ) -> None:
        """It replaces an adapter of that name. All stay in memory, whatever SGLang's `pinned` says."""
        body = calls.read_body(self._service, LoadBody, {"lora_name": lora_name, "lora_path": lora_path})
        self._runtime.run(self._service.models.load(body.lora_name, body.lora_path, replace=True))

    def unload_lora_adapter(self, lora_name: str) -> None:
        body = calls.read_body(self._service, UnloadBody, {"lora_name": lora_name})
        self._runtime.run(self._service.models.unload(body.lora_name))

    def pause_generation(self, mode: str | None = None) -> None:
        """Hold the calls of other threads and tasks, as POST /pause_generation does."""
        body = calls.read_body(self._service, PauseBody, {"mode": mode})
        self._runtime.run(administration.pause(self._service, body.mode, "hold"))

    def continue_generation(self) -> None:
        self._runtime.run(administration.resume(self._service))

    def _generate_body(
        self, prompt: Any, sampling_params: Any, input_ids: Any, options: dict[str, Any]
    ) -> GenerateBody:
        fields = {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids}
        body: GenerateBody = calls.read_body(
            self._service, GenerateBody, fields | {"return_text_in_logprobs": True} | options
        )
        return body

    async def _generate(self, body: GenerateBody, batch: list[GenerateCall]) -> Any:
        shown = self._progress and len(batch) > 1
        with (
            counting("Generating", len(batch), stays=True) if shown else nullcontext(lambda: None) as advance
        ):
            results = await calls.complete_all(self._service, batch, advance)
        return results if body.is_batch() or batch[0].listed else results[0]

    # As methods, these keep the Engine alive for as long as its stream is read.

    def _stream(self, call: Call) -> Iterator[Any]:
        yield from self._runtime.iterate(calls.stream(self._service, call))

    async def _stream_async(self, call: Call) -> AsyncIterator[Any]:
        async with aclosing(self._runtime.iterate_async(calls.stream(self._service, call))) as chunks:
            async for chunk in chunks:
                yield chunk

    def _read(self, dialect: type[Call], fields: dict[str, Any]) -> Call:
        return dialect.read(self._service, calls.read_body(self._service, dialect.schema, fields))

    def _complete(self, dialect: type[Call], fields: dict[str, Any]) -> Any:
        return self._runtime.run(calls.complete(self._service, self._read(dialect, fields)))
