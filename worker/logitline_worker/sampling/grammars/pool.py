"""Decides which grammar processes work, and how long a step waits for them. None of it changes a reply."""

import select
import socket
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

from logitline_protocol.lines import Params
from logitline_protocol.machine import usable_threads
from logitline_worker.sampling.grammars.channel import Channel
from logitline_worker.sampling.grammars.compilations import Compilations
from logitline_worker.sampling.grammars.tasks import Compilation, Grammar, Lane, Task, in_memory

_LARGE_BYTES = 16 << 20
# While large sequences hold more than this together, only the largest of them goes on.
_LARGE_BYTES_IN_ALL = 512 << 20
_OVERDUE_SECONDS = 0.05  # a quick mask then counts as slow, while fewer than _MOST_OVERDUE do
_MOST_OVERDUE = 4
_WAIT_FOR_COST = 100  # seconds that a grammar lets others go first, for each second of its last mask


class GrammarPool:
    def __init__(self, tokenizer_json: str, size: int, end_ids: list[int]) -> None:
        self._size = size
        self._compilations = Compilations(_Root([tokenizer_json, size, end_ids]).fork)
        self._grammars: dict[Grammar, None] = {}
        self._at_work: dict[Task, Lane] = {}
        share = max(usable_threads() // 4, 1)
        self._widths = dict.fromkeys(Lane, share) | {Lane.QUICK_MASK: 2 * share}
        self._answers = 0

    def open(self, params: Params) -> Grammar:
        assert params.grammar_kind
        compilation = self._compilations.take(params.grammar_kind, params.grammar)
        grammar = Grammar(compilation, params.stop_ids, self._size)
        self._grammars[grammar] = None
        return grammar

    def close(self, grammar: Grammar) -> None:
        """A process at work stays in its lane until it answers, or cancels could start any number."""
        del self._grammars[grammar]
        if grammar not in self._at_work:
            grammar.close()
        self._compilations.give_back(grammar.compilation)

    def advance(self, patience: float, *, idle: bool) -> bool:
        """Hand out questions and collect answers. Returns whether there were any.

        It waits, for at most `patience` seconds, only for masks that sequences are about to draw from. If the
        worker is `idle`, it also waits for any first answer.
        """
        if not (self._grammars or self._at_work):
            return False
        deadline, answers = time.monotonic() + patience, self._answers
        self._collect(0)
        awaited = [grammar for grammar in self._grammars if grammar.lane and not grammar.replaying]
        queues = self._queues()
        while True:
            self._start(queues)
            while awaited and not awaited[-1].lane:
                awaited.pop()
            left = deadline - time.monotonic()
            if left <= 0 or not self._at_work or not (awaited or (idle and self._answers == answers)):
                return self._answers > answers
            self._collect(left)

    def _queues(self) -> dict[Lane, deque[Task]]:
        queues: dict[Lane, deque[Task]] = defaultdict(deque)
        for task in self._in_order():
            if task not in self._at_work and (lane := task.lane):
                queues[lane].append(task)
        return queues

    def _in_order(self) -> Iterator[Task]:
        """Grammars take turns, and then the sequences of each, so that n choices count as one."""
        yield from self._compilations
        large = [grammar for grammar in self._grammars if grammar.grown > _LARGE_BYTES]
        paused = set()
        if sum(grammar.grown for grammar in large) > _LARGE_BYTES_IN_ALL:
            paused = set(sorted((each for each in large if each.lane), key=lambda each: each.grown)[:-1])
        going = (grammar for grammar in self._grammars if grammar not in paused)
        yield from sorted(going, key=lambda grammar: (_due(grammar.compilation), grammar.turn))

    def _start(self, queues: dict[Lane, deque[Task]]) -> None:
        now, working = time.monotonic(), Counter(self._at_work.values())
        for asked, lane in self._at_work.items():
            overdue = lane is Lane.QUICK_MASK and now - asked.turn > _OVERDUE_SECONDS
            if overdue and working[Lane.SLOW_MASK] < self._widths[Lane.SLOW_MASK] + _MOST_OVERDUE:
                self._at_work[asked] = Lane.SLOW_MASK
                working.update({lane: -1, Lane.SLOW_MASK: 1})
        for lane, queue in queues.items():
            while queue and working[lane] < self._widths[lane] and (task := self._next(queue, lane)):
                queue.remove(task)
                if task.lane is not lane:  # another sequence has shown what its grammar costs
                    continue
                task.turn = now
                try:
                    task.ask()
                except OSError:
                    task.died()
                else:
                    self._at_work[task] = lane
                    working[lane] += 1

    def _next(self, queue: deque[Task], lane: Lane) -> Task | None:
        if not isinstance(queue[0], Compilation):
            return queue[0]
        return self._compilations.next_of(cast(deque[Compilation], queue), lane)

    def _collect(self, seconds: float) -> None:
        tasks = {task.channel.fileno(): task for task in self._at_work if task.channel}
        watched = select.poll()
        for number in tasks:
            watched.register(number, select.POLLIN)
        for number, _ in watched.poll(seconds * 1000):
            task = tasks[number]
            assert task.channel
            try:
                if not task.started:
                    task.started = task.channel.receive(bool)
                    continue
                task.read()
            except (EOFError, OSError):
                task.died()
            del self._at_work[task]
            self._answers += 1
            if isinstance(task, Compilation):
                self._compilations.tried(task)
            elif task not in self._grammars:
                task.close()


def _due(compilation: Compilation) -> float:
    """Cheap grammars get more turns, so a stream is not queued behind every heavy one."""
    return compilation.turn + _WAIT_FOR_COST * compilation.mask_seconds


class _Root:
    """The process that all others are forks of. It starts on first use, and again if it was killed."""

    def __init__(self, vocabulary: object) -> None:
        self._vocabulary = vocabulary
        self._channel: Channel | None = None

    def fork(self, source_file: int) -> Channel:
        if self._channel:
            with suppress(ConnectionError):
                return self._channel.ask_for_child(source_file)
        ours, theirs = socket.socketpair()
        self._channel, module = Channel(ours), "logitline_worker.sampling.grammars.process"
        with theirs, in_memory(self._vocabulary) as file:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=file,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # out of reach of the terminal's Ctrl-C
            )
        threading.Thread(target=process.wait, name="grammars", daemon=True).start()
        return self._channel.ask_for_child(source_file)
