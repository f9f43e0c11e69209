"""A loaded model with its cache: runs a step's plan and answers its picks."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple, cast

import torch
from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_protocol.lines import Params
from logitline_worker.backends.interface import FRESH, Backend, Carry, HeldAdapter, Model, RoutedCache, Span
from logitline_worker.backends.passes import Passes
from logitline_worker.checkpoint.adapter import Base, digest_of, read_deltas
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.engine.capacity import capacity_for_bytes, capacity_for_tokens, stretch
from logitline_worker.graph.state import PAGE_SIZE
from logitline_worker.models.decoder import Decoder
from logitline_worker.models.fingerprint import fingerprint
from logitline_worker.models.registry import build, read_family
from logitline_worker.progress import report, tracking
from logitline_worker.sampling.pick import Draw, Outcome, Pick, Report
from logitline_worker.sampling.selection import select_batches
from logitline_worker.scheduling.memory import Memory
from logitline_worker.scheduling.plan import Budget, Plan, Work
from logitline_worker.scheduling.sequence import Sequence

Loaded = tuple[Model, str]  # with its fingerprint
Fit = Callable[[Tensor, int], Tensor]  # from logits and their number of rows, to those that picks read

_NO_CARRY = Carry()
_span = partial(tuple.__new__, Span)  # from all of its fields, in a third of the time that Span() takes


class Adapter(NamedTuple):
    digest: str
    held: HeldAdapter


class Runner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        budget: Budget,
        context: int | None,
        kv_tokens: int | None,
        share: Callable[[int], int] = lambda room: room,
    ) -> None:
        """`share` says how many of the bytes that there are for caches this model may take."""
        self._backend, self.rows, self._asked_context = backend, budget.rows, context
        self.adapters: dict[str, HeldAdapter] = {}  # by digest
        self.decoder = decoder = read_family(checkpoint.config, context)
        if context and context > decoder.context:
            raise LoadError(f"--context {context} is more than the model's {decoder.context}")
        if context and kv_tokens and context > kv_tokens:
            raise LoadError(f"--context {context} does not fit --kv-tokens {kv_tokens}")
        backend.prepare(build(decoder, Tensors()))  # what the back end lacks is refused before any download
        with checkpoint.tensors(decoder.tensor_name) as weights:
            graph = build(decoder, weights)
            passes = backend.prepare(graph)
            self.layout = layout = passes.layout
            self._sites = passes.sites
            room, sizes, window = backend.cache_bytes(graph), backend.bytes_of(layout), layout.window
            if kv_tokens:
                capacity = capacity_for_tokens(kv_tokens, sizes, window, budget)
            else:
                capacity = capacity_for_bytes(share(room), sizes, window, budget, context or decoder.context)
            self.capacity = stretch(capacity, context or 1, window, budget)
            # A sequence must fit the cache by itself, or preempting the others would not help it.
            self.context = min(context or decoder.context, self.capacity.pages * PAGE_SIZE)
            self._cache = backend.cache(layout, self.capacity)
            self._model, self.fingerprint = self._load(passes, weights, decoder)
        self.rehearse(1)  # so that whatever a back end does on first use is done now

    @property
    def read_rows(self) -> int:
        return self._model.read_rows

    @property
    def routing(self) -> tuple[int, ...]:
        """The layers and the experts of each, if any layer has them."""
        routings = self.layout.routings
        return (self.decoder.num_hidden_layers, routings[0].chosen) if routings else ()

    def stage(self, checkpoint: Checkpoint) -> Loaded:
        """Read other weights of the same shape. Where the back end allows, steps go on meanwhile."""
        decoder = read_family(checkpoint.config, self._asked_context)
        old, new = self.decoder.describe(), decoder.describe()
        if key := next((key for key in old | new if old.get(key) != new.get(key)), None):
            raise LoadError(f"{checkpoint.name} differs from the model being served in its {key}")
        with checkpoint.tensors(decoder.tensor_name) as weights:
            graph = build(decoder, weights)
            self._backend.cache_bytes(graph)  # which refuses weights that cannot fit
            return self._load(self._backend.prepare(graph), weights, decoder)

    def switch(self, loaded: Loaded) -> None:
        """The cache's contents are void afterwards."""
        self._model, self.fingerprint = loaded
        self.rehearse(1)

    def read_adapter(self, path: str, model: str) -> Adapter:
        """Steps may go on meanwhile. `model` names the weights being served."""
        deltas = read_deltas(path, Base(model, self._sites, self.decoder.tensor_name), report)
        return Adapter(digest_of(deltas), self._backend.hold_adapter(self._sites, deltas))

    def run(self, plan: Plan, works: list[Work], picks: list[Pick]) -> list[Outcome]:
        """`works` are those of the plan that go ahead.

        `picks` are in their order: the scored positions of each, then its sampled ones.
        """
        self.copy(plan)
        read = []
        for work, span in zip(works, self.extend(works), strict=True):
            sequence, scored = work.sequence, work.scored
            if (first := sequence.unrouted) is not None:
                work.experts = self._experts(work, range(first, work.end + len(work.draft)))
            if scored:
                tokens = sequence.ids[scored.start : scored.stop]
                read.append(span._replace(start=scored.start, tokens=tokens))
            if work.samples:
                if span.start != (last := work.end - 1):
                    span = span._replace(start=last, tokens=[sequence.ids[last], *work.draft])
                read.append(span)
        return self.answer(read, picks)

    def copy(self, plan: Plan) -> None:
        if plan.copies:
            self._cache.copy(plan.copies, plan.window_copies)

    def extend(self, works: list[Work]) -> list[Span]:
        """Returns each one's span, which has no tokens if it had nothing to compute."""
        spans = []
        for work in works:
            sequence, carry = work.sequence, _NO_CARRY
            start, digest = sequence.computed, sequence.root.adapter
            if target := sequence.target:
                source = sequence.state.number if sequence.state else FRESH
                carry = Carry(source, target.number, work.end - start)
            tokens = sequence.ids[start : work.end] + work.draft
            adapter = self.adapters[digest] if digest else None
            spans.append(_span((start, tokens, sequence.table, sequence.window_table, carry, adapter)))
        self.extend_by([span for span in spans if span.tokens])
        return spans

    def extend_by(self, spans: list[Span]) -> None:
        if spans:
            self._model.extend(spans)

    def answer(
        self, spans: list[Span], picks: list[Pick], fit: Fit = lambda logits, _: logits
    ) -> list[Outcome]:
        """One pick for each position of the spans."""
        unanswered = iter(picks)
        batches = (
            (fit(self._model.read(batch), rows), list(islice(unanswered, rows)))
            for batch, rows in _in_batches(spans, self.read_rows)
        )
        return select_batches(self._backend, batches)

    def rehearse(self, rows: int) -> None:
        """A step of at most a page's rows, through everything. It overwrites the first of the cache."""
        spans = [
            Span(0, [row % self.decoder.vocab_size for row in range(rows)], [0], [0], Carry(FRESH, 0, 1))
        ]
        self._model.extend(spans)
        self.answer(spans, [Pick(Draw(Params(), 0), Report("raw", 1, (0,)))] * rows)

    def flush(self, memory: Memory) -> None:
        for name, part in memory.parts.items():
            part.flush()
            self._give_back(name, part.free)

    def _give_back(self, part: str, numbers: list[int]) -> None:
        free = set(numbers)
        starts = sorted(number for number in free if number - 1 not in free)
        stops = sorted(number + 1 for number in free if number + 1 not in free)
        for run in map(range, starts, stops):
            self._cache.give_back(part, run)

    def _experts(self, work: Work, positions: range) -> list[list[int]]:
        """A dense layer has zeros, as in vLLM and SGLang."""
        layers = [routing.layer for routing in self.layout.routings]
        found = cast(RoutedCache, self._cache).experts(work.sequence.table, positions)
        experts = torch.zeros(len(positions), *self.routing, dtype=found.dtype)
        experts[:, layers] = torch.unflatten(found, 1, (len(layers), -1))
        return experts.flatten(1).tolist()

    def _load(self, passes: Passes, weights: Tensors, decoder: Decoder) -> Loaded:
        with tracking("loading weights") as progress:
            model = self._backend.compile(passes, self._cache, self.rows, self.context, progress)
            return model, fingerprint(self._backend.identity, decoder, weights)


def span_of(sequence: Sequence, start: int, tokens: list[int], carry: Carry | None = None) -> Span:
    return Span(start, tokens, sequence.table, sequence.window_table, carry or _NO_CARRY)


def _in_batches(spans: list[Span], limit: int) -> Iterator[tuple[list[Span], int]]:
    """Runs of spans with at most `limit` rows, and their number of rows. A span is cut where needed."""
    batch: list[Span] = []
    room = limit
    for span in spans:
        while len(span.tokens) > room:
            if room:
                batch.append(span._replace(tokens=span.tokens[:room]))
                span = span._replace(start=span.start + room, tokens=span.tokens[room:])
            yield batch, limit
            batch, room = [], limit
        batch.append(span)
        room -= len(span.tokens)
    if batch:
        yield batch, limit - room
