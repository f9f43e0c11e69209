"""A rank other than 0. It has no scheduler: it builds the graphs that rank 0 names, and obeys."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

from logitline_protocol.engine import LoadError
from logitline_worker.backends.group import messages
from logitline_worker.backends.group.collectives import Seat, connect
from logitline_worker.backends.group.link import Link, Lose, framed
from logitline_worker.backends.group.rank import Rank
from logitline_worker.backends.interface import Backend
from logitline_worker.checkpoint.checkpoint import SavedModel
from logitline_worker.graph.values import Graph
from logitline_worker.models.registry import build, read_family
from logitline_worker.progress import report


class FollowingRank:
    def __init__(self, link: Link, model: str, revision: str | None, lose: Lose) -> None:
        """`model` is this machine's name for the one that rank 0 starts with."""
        self._link, self._lose = link, lose
        self._model, self._revision = model, revision

    def serve(self, rank: int, size: int, open_backend: Callable[[bool], Backend]) -> None:
        """Until rank 0 leaves. `open_backend` is told whether the model is quantized."""
        link = self._link
        if not isinstance(opening := link.inbox.get(), messages.Open):
            return
        self._its_model = opening.model
        try:
            backend = open_backend(SavedModel(self._model, report, self._revision).is_quantized)
        except LoadError as error:
            link.send(framed(messages.Refusal(str(error))))
            link.inbox.get()  # rank 0 reports it
            return
        link.send(framed(messages.Answer(text=backend.identity)))
        seat = Seat.other(link.other_host, opening.store_port, rank, size, link.own_host)
        peers = connect(seat, backend, self._lose)
        self._rank = Rank(backend, peers)
        while not isinstance(message := link.inbox.get(), messages.Leave):
            if isinstance(message, messages.Watch):
                link.patience, peers.patience = message.seconds, timedelta(seconds=message.seconds)
                gc.freeze()
            elif not isinstance(message, messages.Question):
                self._rank.obey(cast(messages.Order, message))
            elif backend.compiles_aside or isinstance(message, messages.Hold):
                threading.Thread(target=self._reply, args=(message,), name="reading", daemon=True).start()
            else:
                self._reply(message)

    def _reply(self, question: messages.Question) -> None:
        reply: messages.Message
        try:
            reply = self._answer(question)
        except LoadError as error:
            reply = messages.Refusal(str(error))
        except Exception as error:  # which would end a worker by itself too
            self._lose(repr(error))
            raise
        gc.collect()  # a graph refers to itself, and may keep its checkpoint's files mapped
        self._link.send(framed(reply))

    def _answer(self, question: messages.Question) -> messages.Answer:
        match question:
            case messages.Measure(source):
                with self._graph(source) as graph:
                    return messages.Answer(number=self._rank.measure(graph))
            case messages.Compile(source):
                with self._graph(source) as graph:
                    return messages.Answer(text=self._rank.compile(question, graph, lambda share: None))
            case messages.Hold():
                self._rank.hold(question)
        return messages.Answer()

    @contextmanager
    def _graph(self, source: messages.Source) -> Iterator[Graph]:
        name, revision = source.model, source.revision
        if name == self._its_model != self._model:
            name, revision = self._model, self._revision
        saved = SavedModel(name, report, revision)
        decoder = read_family(saved.config, source.context)
        with saved.tensors(decoder.tensor_name) as weights:
            yield build(decoder, weights)
