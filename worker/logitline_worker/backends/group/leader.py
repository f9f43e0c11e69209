"""The group as rank 0's engine sees it: one back end, which holds the whole model."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_worker.backends.group import messages
from logitline_worker.backends.group.collectives import Seat, connect
from logitline_worker.backends.group.link import Link, Lose, framed
from logitline_worker.backends.group.meeting import Address, listen_at
from logitline_worker.backends.group.rank import Rank, sent_delta, sent_span
from logitline_worker.backends.group.share import Share
from logitline_worker.backends.interface import Backend, Capacity, PageCopy, Span
from logitline_worker.backends.passes import Layout, Passes
from logitline_worker.graph.adapters import Delta, Site
from logitline_worker.graph.values import Graph

Own = TypeVar("Own")


class GroupBackend:
    """Graphs, passes and sizes are the whole model's on this side, and each rank takes its share."""

    def __init__(self, own: Backend, links: Sequence[Link], model: str, lose: Lose) -> None:
        """`model` is the name for which the other ranks may have one of their own."""
        self._own, self._links = own, links
        self._asking = threading.Lock()
        self._numbers = itertools.count()
        # A finalizer may run while its thread is sending, so it only leaves word.
        self._dropped: SimpleQueue[int] = SimpleQueue()
        server = listen_at(Address(links[0].own_host, 0))
        port, seat = server.getsockname()[1], Seat.first(server, len(links) + 1)
        _, answers = self._ask(messages.Open(model, port), lambda: None)
        for link, answer in zip(links, answers, strict=True):
            if answer.text != own.identity:
                raise LoadError(
                    f"rank {link.rank} computes as {answer.text!a}, and rank 0 as {own.identity!a}"
                )
        self._peers = connect(seat, own, lose)
        self.rank = Rank(own, self._peers)

    def __getattr__(self, name: str) -> Any:
        """All else is rank 0's alone: the defaults, the sampler, and a draft model."""
        return getattr(self._own, name)

    def watch(self, seconds: float) -> None:
        """From now on, a rank is lost if it is silent, or keeps a step waiting, for so long."""
        self._send(messages.Watch(seconds))
        self._peers.patience = timedelta(seconds=seconds)
        for link in self._links:
            link.patience = seconds

    def prepare(self, graph: Graph) -> Passes:
        passes = self._own.prepare(graph)
        self._own.prepare(Share(graph, self._peers).graph)
        return passes

    def cache_bytes(self, graph: Graph) -> int:
        self._drop()  # which makes room
        room, answers = self._ask(messages.Measure(_source(graph)), lambda: self.rank.measure(graph))
        return min(room, *(answer.number for answer in answers))

    def cache(self, layout: Layout, capacity: Capacity) -> "_Cache":
        """The ranks make theirs with the first model, whose share says what they keep."""
        cache = _Cache(self)
        cache.capacity = capacity
        return cache

    def compile(
        self, passes: Passes, cache: "_Cache", rows: int, context: int, progress: Callable[[float], None]
    ) -> "_Model":
        graph, model = passes.extend[-1].out.graph, _Model(self)
        order = messages.Compile(_source(graph), model.number, cache.number, cache.capacity, rows, context)
        fingerprint, answers = self._ask(order, lambda: self.rank.compile(order, graph, progress))
        for link, answer in zip(self._links, answers, strict=True):
            if answer.text != fingerprint:
                raise LoadError(f"rank {link.rank} has other weights than rank 0 for {order.source.model}")
        return model

    def hold_adapter(self, sites: Sequence[Site], deltas: Sequence[Sequence[Delta]]) -> "_Held":
        adapter = _Held(self)
        order = messages.Hold(adapter.number, [list(map(sent_delta, own)) for own in deltas])
        self._ask(order, lambda: self.rank.hold(order))
        return adapter

    def number_for(self, thing: object) -> int:
        """The ranks keep what has this number for as long as the thing lives."""
        number = next(self._numbers)
        weakref.finalize(thing, self._dropped.put, number)
        return number

    def order(self, order: messages.Order) -> Any:
        self._drop()
        self._send(order)
        return self.rank.obey(order)

    def _drop(self) -> None:
        with suppress(Empty):
            while True:
                drop = messages.Drop(self._dropped.get_nowait())
                self._send(drop)
                self.rank.obey(drop)

    def _send(self, message: messages.Message) -> None:
        frame = framed(message)
        for link in self._links:
            link.send(frame)

    def _ask(self, question: messages.Question, work: Callable[[], Own]) -> tuple[Own, list[messages.Answer]]:
        """Rank 0 does its own `work` meanwhile. Raises the LoadError of any rank, once all have finished."""
        with self._asking:
            self._send(question)
            try:
                own = work()
            except LoadError:
                self._replies()
                raise
            replies = self._replies()
        for link, reply in zip(self._links, replies, strict=True):
            if isinstance(reply, messages.Refusal):
                raise LoadError(f"rank {link.rank}: {reply.reason}")
        return own, cast(list[messages.Answer], replies)

    def _replies(self) -> list[messages.Message]:
        return [link.inbox.get() for link in self._links]


class _Held:
    """Stands for something that each rank has a share of."""

    def __init__(self, group: GroupBackend) -> None:
        self.number, self._group = group.number_for(self), group

    @property
    def _own(self) -> Any:
        return self._group.rank.held[self.number]


class _Cache(_Held):
    capacity: Capacity

    def copy(self, pages: Sequence[PageCopy], window_pages: Sequence[PageCopy] = ()) -> None:
        self._group.order(messages.Copy(self.number, list(pages), list(window_pages)))

    def give_back(self, part: str, numbers: range) -> None:
        self._group.order(messages.GiveBack(self.number, part, numbers.start, numbers.stop))

    def experts(self, pages: Sequence[int], positions: range) -> Tensor:
        """Every rank routes all rows."""
        found: Tensor = self._own.experts(pages, positions)
        return found


class _Model(_Held):
    @property
    def read_rows(self) -> int:
        rows: int = self._own.read_rows
        return rows

    def extend(self, spans: Sequence[Span]) -> None:
        self._group.order(messages.Extend(self.number, list(map(sent_span, spans))))

    def read(self, spans: Sequence[Span]) -> Tensor:
        logits: Tensor = self._group.order(messages.Read(self.number, list(map(sent_span, spans))))
        return logits


def _source(graph: Graph) -> messages.Source:
    assert graph.origin
    return messages.Source(graph.origin.model, graph.origin.revision, graph.origin.context)
