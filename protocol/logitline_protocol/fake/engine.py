"""Slots, a queue and a prefix cache around the fake model."""

import math
import os
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from logitline_protocol.engine import LoadError
from logitline_protocol.fake.model import FakeModel, adapter_digest, digest, loaded_fingerprint
from logitline_protocol.fake.script import scripted_reply
from logitline_protocol.lines import Begin, Done, Error, Ready, SlotLine, Status, Token

PAGE = 16


class _Declared(msgspec.Struct):
    """What `ready.json` in a loaded folder can change in READY."""

    tokenizer: str | None = None
    end_ids: tuple[int, ...] | None = None


@dataclass
class _Adapter:
    digest: str


@dataclass
class _Running:
    steps: Iterator[list[SlotLine]]
    cached: int
    generated: int = 0


class FakeEngine:
    def __init__(
        self,
        ready: Ready,
        *,
        step_delay: float = 0.0,
        step_tokens: int = 256,
        cache_pages: int = 4096,
        script: Path | None = None,
        read_delay: float = 0.0,
    ) -> None:
        self.ready = self._first_ready = ready
        self._model = FakeModel(ready.fingerprint, ready.vocab, math.prod(ready.routing))
        self._step_delay = step_delay
        self._step_tokens = step_tokens
        self._cache_pages = cache_pages
        self._script = script
        self._read_delay = read_delay
        self.adapters: set[str] = set()
        self._pages: OrderedDict[int, None] = OrderedDict()
        self._waiting: OrderedDict[int, tuple[Begin, Sequence[int]]] = OrderedDict()
        self._running: dict[int, _Running] = {}
        self._ended: list[SlotLine] = []
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting or self._ended)

    def begin(self, request: Begin) -> None:
        try:
            scripted = scripted_reply(self._script, request, self.ready.vocab) if self._script else []
        except (OSError, ValueError) as error:
            self._ended.append(Error(request.slot, "invalid", f"cannot use {self._script}: {error}"))
        else:
            self._waiting[request.slot] = request, scripted

    def stop(self, slot: int) -> None:
        if self._waiting.pop(slot, None):
            self._ended.append(Done(slot, "cancel"))
        elif running := self._running.pop(slot, None):
            self._ended.append(Done(slot, "cancel", running.generated, running.cached))

    def step(self) -> list[SlotLine]:
        if self._step_delay:
            time.sleep(self._step_delay)
        while self._waiting and len(self._running) < max(self.ready.slots, 1):
            slot, (request, scripted) = self._waiting.popitem(last=False)
            cached = min(self._use_cache(request), len(request.ids) - request.params.resume - 1)
            self._running[slot] = _Running(self._run(request, scripted, cached), cached)
        lines, self._ended = self._ended, []
        for slot, running in list(self._running.items()):
            new = next(running.steps)
            lines += new
            if new and isinstance(new[-1], (Done, Error)):
                del self._running[slot]
            else:
                running.generated += sum(isinstance(line, Token) for line in new)
        self._steps += 1
        return lines

    def status(self) -> Status:
        return Status(
            steps=self._steps,
            running=len(self._running),
            waiting=len(self._waiting),
            pages_used=len(self._running),
            pages_total=self._cache_pages,
        )

    def flush(self) -> None:
        self._pages.clear()

    def read_adapter(self, path: str) -> _Adapter:
        time.sleep(self._read_delay)
        try:
            file = Path(path, "adapter_model.safetensors") if os.path.isdir(path) else Path(path)
            return _Adapter(adapter_digest(file.read_bytes()))
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot read {path}: {error}") from None

    def attach(self, adapter: _Adapter) -> None:
        self.adapters.add(adapter.digest)

    def detach(self, digest: str) -> None:
        self.adapters.remove(digest)

    def load(self, model: str, weight_version: str) -> None:
        self.switch(self.stage(model), weight_version)

    def stage(self, model: str) -> Ready:
        time.sleep(self._read_delay)
        if not os.path.exists(model):
            raise LoadError(f"{model} does not exist")
        fingerprint = loaded_fingerprint(model, os.path.getsize(model) if os.path.isfile(model) else 0)
        path = Path(model, "ready.json")
        try:
            declared = (
                msgspec.json.decode(path.read_bytes(), type=_Declared) if path.exists() else _Declared()
            )
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot read {path}: {error}") from None
        return replace(
            self.ready,
            fingerprint=fingerprint,
            model=model,
            tokenizer=self._first_ready.tokenizer if declared.tokenizer is None else declared.tokenizer,
            end_ids=self._first_ready.end_ids if declared.end_ids is None else declared.end_ids,
        )

    def switch(self, staged: Ready, weight_version: str) -> None:
        self.ready = replace(staged, weight_version=weight_version)
        self._model = FakeModel(staged.fingerprint, staged.vocab, math.prod(staged.routing))
        self.flush()

    def _run(self, request: Begin, scripted: Sequence[int], cached: int) -> Iterator[list[SlotLine]]:
        length = len(request.ids) - request.params.resume
        prompt_lines = self._model.prompt_lines(request)
        # Each step takes one chunk of the prompt, and the last chunk shares a step with the first token.
        for _ in range((length - cached - 1) // self._step_tokens):
            yield list(islice(prompt_lines, self._step_tokens))
        for step in self._model.output_steps(request, scripted):
            if step and isinstance(step[-1], Done):
                step[-1].cached = cached
            yield [*prompt_lines, *step]

    def _use_cache(self, request: Begin) -> int:
        """Keep the prompt's whole pages, and return how many of its first positions were there."""
        cached = 0
        page = digest(request.params.salt, request.params.adapter)
        for end in range(PAGE, len(request.ids) + 1, PAGE):
            page = hash((page, *request.ids[end - PAGE : end]))
            if page in self._pages and cached == end - PAGE:
                cached = end
            self._pages[page] = None
            self._pages.move_to_end(page)
        while len(self._pages) > self._cache_pages:
            self._pages.popitem(last=False)
        return cached
