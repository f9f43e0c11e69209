"""The worker's side of each grammar process: what to ask it next, and what it has answered."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import IO

import numpy as np

from logitline_protocol.lines import GrammarKind
from logitline_protocol.shared import derived
from logitline_worker.sampling.grammars import limits
from logitline_worker.sampling.grammars.channel import Allowed, Answer, Channel, Compiled, Question
from logitline_worker.sampling.pick import SlotError
from logitline_worker.sampling.vocabulary import Mask, bits_of

_QUICK_COMPILE_SECONDS = 0.25
_QUICK_MASK_SECONDS = 0.01
_STEP_TOKENS = 64  # more than one step adds, so a process that is further behind is replaying
_QUESTION_TOKENS = 2048  # few enough that sending never waits for the process to read
_MOST_FALSE_STARTS = 3
_MEGABYTES = limits.MEMORY_BYTES >> 20


class Lane(Enum):
    """Each has its own few processes at work, so slow tasks queue only behind each other."""

    QUICK_COMPILE = auto()
    SLOW_COMPILE = auto()
    QUICK_MASK = auto()
    SLOW_MASK = auto()


class Task:
    """A process that dies is tried once more, so that only the request's own cost can fail it."""

    def __init__(self) -> None:
        self.channel: Channel | None = None
        self.started = False  # whether the process has been heard from
        self.second_try = False
        self._false_starts = 0
        self.failure: SlotError | None = None
        self.grown = 0  # bytes
        self.turn = 0.0  # when it, or one of its sequences, was last asked

    @property
    def lane(self) -> Lane | None:
        """None if there is nothing to ask."""
        raise NotImplementedError

    def ask(self) -> None:
        raise NotImplementedError

    def read(self) -> None:
        raise NotImplementedError

    def died(self) -> None:
        if not self.started:  # its parent is gone, or cannot fork
            self._false_starts += 1
            if self._false_starts > _MOST_FALSE_STARTS:
                self.failure = SlotError("internal", "a process for the grammar cannot be started")
        elif self.second_try:
            self.failure = self._too_costly()
        else:
            self.second_try = True
        self.close()

    def close(self) -> None:
        if self.channel:
            self.channel.close()
        self.channel, self.started, self.grown = None, False, 0

    def _too_costly(self) -> SlotError:
        raise NotImplementedError


class Compilation(Task):
    """One source, for all sequences that have it. The first try is short, so a slow one soon steps aside."""

    def __init__(self, kind: GrammarKind, source: str, fork_root: Callable[[int], Channel]) -> None:
        super().__init__()
        self.key, self._fork_root = (kind, source), fork_root
        self._asked_at = 0.0
        self.compiled = False
        self.costly = False  # whether it is known to be slow or large
        self.held = 0  # bytes of room that it was given
        self.failed_by_chance = False  # by a backstop or the system, so another request may fare better
        self.mask_seconds = _QUICK_MASK_SECONDS  # of the latest answer to any of its sequences

    @property
    def compiling(self) -> bool:
        return self.channel is not None and not self.compiled

    @property
    def lane(self) -> Lane | None:
        if self.compiled or self.failure:
            return None
        return Lane.SLOW_COMPILE if self.costly else Lane.QUICK_COMPILE

    def ask(self) -> None:
        seconds = limits.COMPILE_SECONDS if self.costly else _QUICK_COMPILE_SECONDS
        self._asked_at = time.monotonic()
        with in_memory([*self.key, seconds, not self.costly]) as file:
            self.channel = self._fork_root(file.fileno())

    def read(self) -> None:
        assert self.channel
        answer = self.channel.receive(Compiled)
        self.compiled, self.grown = not answer.failure, answer.grown
        if answer.failure:
            self.failure = self._failure(answer.failure)
            self.close()

    def died(self) -> None:
        if self.started and not self.costly:  # the end of the short try is no death
            self.costly = True
            self.close()
        else:
            # One that has had all its time gets no second try, which would double the bound.
            self.second_try |= self.started and time.monotonic() - self._asked_at >= limits.COMPILE_SECONDS
            super().died()
            self.failed_by_chance = self.failure is not None

    def close(self) -> None:
        super().close()
        self.compiled = False

    def fork(self) -> Channel:
        assert self.channel
        try:
            return self.channel.ask_for_child()
        except ConnectionError:  # killed from outside, so it is compiled anew
            self.second_try = False
            self.close()
            raise

    def _too_costly(self) -> SlotError:
        bounds = f"{limits.COMPILE_SECONDS:g} s and {_MEGABYTES} MB"
        return self._failure(f"it is too large or too deeply nested to compile in {bounds}")

    def _failure(self, text: str) -> SlotError:
        subject = "composed grammar" if self.key[0] == "composed" else self.key[0]
        return SlotError("grammar", f"the {subject} cannot be compiled: {text}")


class Grammar(Task):
    """One sequence's masks. `want` says for which output, and the pool's next turns bring them."""

    def __init__(self, compilation: Compilation, stop_ids: tuple[int, ...], size: int) -> None:
        super().__init__()
        self.compilation = compilation
        self._stops = derived(stop_ids, bits_of, size) if stop_ids else None
        self._output: list[int] | None = None
        self._draft: list[int] = []
        self._asked_draft: list[int] = []
        self._answer: Answer | None = None

    def want(self, output: list[int], draft: list[int]) -> None:
        """`output` only ever grows."""
        self._output, self._draft = output, draft

    @property
    def ready(self) -> bool:
        """Whether `masks` can be called."""
        return bool(self.failure or self.compilation.failure or (self._answer and not self._behind))

    @property
    def replaying(self) -> bool:
        return self._behind > _STEP_TOKENS

    @property
    def passed(self) -> int:
        """How many tokens of the output were drawn from a mask that the grammar is known to reach."""
        return self._answer.position + (not self._answer.failure) if self._answer else 0

    def masks(self) -> list[Mask]:
        """One for the output, and one after each of some drafted tokens. Raises SlotError."""
        if failure := self.failure or self.compilation.failure:
            raise SlotError(failure.code, failure.text)
        assert self._answer
        first, *drafted = map(self._with_stops, self._answer.allowed)
        if not first.any():
            raise SlotError("grammar", "the grammar cannot go on: its next token could only be a stop id")
        masks = [first]
        for mask, asked, wanted in zip(drafted, self._asked_draft, self._draft, strict=False):
            if asked != wanted:
                break
            masks.append(mask)
        return masks

    @property
    def lane(self) -> Lane | None:
        if self._output is None or self.ready or not self.compilation.compiled:
            return None
        seconds = self._answer.seconds if self._answer else self.compilation.mask_seconds
        slow = self.replaying or self.second_try or seconds > _QUICK_MASK_SECONDS
        return Lane.SLOW_MASK if slow else Lane.QUICK_MASK

    def ask(self) -> None:
        assert self._output is not None
        self.channel = self.channel or self.compilation.fork()
        self.compilation.turn = self.turn
        start = len(self._output) - self._behind
        # It may have been a draft that killed the first process.
        self._asked_draft = [] if self.second_try or self.replaying else list(self._draft)
        # Token by token towards the end, so that a second death shows exactly how far the grammar got.
        count = max(self._behind - _STEP_TOKENS, 1) if self.second_try else self._behind
        tokens = self._output[start : start + min(count, _QUESTION_TOKENS)]
        self.channel.send(Question(tokens, self._asked_draft, self._stops is not None))

    def read(self) -> None:
        assert self.channel
        self._answer = answer = self.channel.receive(Answer)
        self.grown, self.compilation.mask_seconds = answer.grown, answer.seconds
        if answer.failure:
            self.failure = SlotError("grammar", f"the grammar cannot go on: {answer.failure}")

    def died(self) -> None:
        if self.started:
            self.compilation.mask_seconds = limits.MASK_SECONDS
        super().died()
        if not self.failure:
            self._answer = None

    @property
    def _behind(self) -> int:
        return len(self._output or ()) - (self._answer.position if self._answer else 0)

    def _with_stops(self, allowed: Allowed) -> Mask:
        mask = np.frombuffer(allowed.bits, np.int32)
        if self._stops is None:
            return mask
        return mask | self._stops if allowed.can_end else mask & ~self._stops

    def _too_costly(self) -> SlotError:
        bounds = f"{limits.MASK_SECONDS:g} s for one token, or {_MEGABYTES} MB"
        return SlotError("grammar", f"the grammar cannot go on: it needs more than {bounds}")


@contextmanager
def in_memory(value: object) -> Iterator[IO[str]]:
    """A file of JSON. Unlike a socket, it takes any size without waiting for a reader."""
    # macOS has no files in memory, and a container may have no folder to write to.
    has_any = hasattr(os, "memfd_create")
    with open(os.memfd_create("grammar"), "w+") if has_any else tempfile.TemporaryFile("w+") as file:
        file.write(json.dumps(value))
        file.seek(0)
        yield file
