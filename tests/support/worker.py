"""Drive a real worker in this process, holding every line to the protocol's state machine."""

import functools
from dataclasses import dataclass, field

import msgspec

from logitline_protocol.lines import (
    Beam,
    Begin,
    Done,
    Error,
    Experts,
    Live,
    Logprob,
    Params,
    PromptLogprob,
    Token,
)
from logitline_protocol.slot import SlotState
from logitline_worker.backends.cpu.backend import CpuBackend
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.engine.worker import Settings, Worker


@dataclass
class Reply:
    """Two replies are equal if all that the promise covers is."""

    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    experts: list = field(default_factory=list)
    beams: list = field(default_factory=list)  # (score, cumulative, reason, Reply)
    live: list = field(default_factory=list)  # (parents, ids, sums); their LP lines go to `scores`
    reason: str = ""
    end: Done | Error | None = field(default=None, compare=False)

    def take(self, line):
        latest = self.beams[-1][-1] if self.beams else self
        match line:
            case Token():
                latest.tokens.append(line.id)
            case Logprob():
                latest.scores.append(line.scores)
            case PromptLogprob():
                self.prompt_scores.append(line.scores)
            case Experts():
                self.experts.append(line.ids)
            case Live():
                self.live.append((line.parents, line.ids, line.sums))
            case Beam():
                self.beams.append((line.score, line.cumulative, line.reason, Reply()))
            case Done() | Error():
                self.reason, self.end = line.reason if isinstance(line, Done) else line.code, line


@functools.cache
def cpu_backend(threads=1, dtype="float32"):
    return CpuBackend(threads, print, dtype)


def make_worker(model, backend=None, **settings):
    settings.setdefault("kv_tokens", 4096)
    return Worker(Checkpoint(str(model), print), backend or cpu_backend(), Settings(**settings))


def request(prompt, max_new, **params):
    return Begin(0, max_new, list(prompt), Params(**params))


def run(worker, requests, arrivals=None, cancels=None):
    """Request i begins before step arrivals[i], and is stopped before step cancels[i] if there is one."""
    requests = [msgspec.structs.replace(begin, slot=slot) for slot, begin in enumerate(requests)]
    arrivals, cancels = arrivals or [0] * len(requests), cancels or {}
    states, replies = [SlotState(begin) for begin in requests], [Reply() for _ in requests]
    step = 0
    while worker.busy or step <= max(arrivals):
        for begin, arrival in zip(requests, arrivals, strict=True):
            if arrival == step:
                worker.begin(begin)
            if cancels.get(begin.slot) == step:
                worker.stop(begin.slot)
        for line in worker.step():
            states[line.slot].accept(line)
            replies[line.slot].take(line)
        step += 1
        assert step < 20_000, "the worker makes no progress"
    status = worker.status()
    assert (status.running, status.waiting, status.pages_used) == (0, 0, 0)
    assert all(state.ended for state in states)
    return replies


def ask(worker, prompt, max_new, **params):
    return run(worker, [request(prompt, max_new, **params)])[0]


def alone(worker, begin):
    """The reply from a cold cache, with nothing else running."""
    worker.flush()
    return run(worker, [begin])[0]
