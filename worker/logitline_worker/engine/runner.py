"""A loaded model with its cache: runs a step's plan and answers its picks."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, cast

import torch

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
from logitline_worker.sampling.selection import select, select_batches
from logitline_worker.scheduling.plan import Budget, Plan, Work

Loaded = tuple[Model, str]  # with its fingerprint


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
    ) -> None:
        self._backend, self._rows, self._asked_context = backend, budget.rows, context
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
                capacity = capacity_for_bytes(room, sizes, window, budget, context or decoder.context)
            self.capacity = stretch(capacity, context or 1, window, budget)
            # A sequence must fit the cache by itself, or preempting the others would not help it.
            self.context = min(context or decoder.context, self.capacity.pages * PAGE_SIZE)
            self._cache = backend.cache(layout, self.capacity)
            self._model, self.fingerprint = self._load(passes, weights, decoder)
        self._warm_up()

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
        self._warm_up()

    def read_adapter(self, path: str, model: str) -> Adapter:
        """Steps may go on meanwhile. `model` names the weights being served."""
        deltas = read_deltas(path, Base(model, self._sites, self.decoder.tensor_name), report)
        return Adapter(digest_of(deltas), self._backend.hold_adapter(self._sites, deltas))

    def run(self, plan: Plan, works: list[Work], picks: list[Pick]) -> list[Outcome]:
        """`works` are those of the plan that go ahead.

        `picks` are in their order: the scored positions of each, then its sampled ones.
        """
        extended, read = [], []
        only_pages = not (self.layout.windowed or self.layout.recurrences)
        for work in works:
            ids, start, scored = work.sequence.ids, work.sequence.computed, work.scored
            pages = [page.number for page in work.sequence.pages]
            adapter = self.adapters[digest] if (digest := work.sequence.root.adapter) else None
            if tokens := ids[start : work.end] + work.draft:
                span = Span(start, tokens, pages, adapter=adapter)
                extended.append(span if only_pages else _with_the_rest(span, work))
            if scored:
                read.append(Span(scored.start, ids[scored.start : scored.stop], pages, adapter=adapter))
            if work.samples:
                read.append(Span(len(ids) - 1, [ids[-1], *work.draft], pages, adapter=adapter))
        if plan.copies:
            self._cache.copy(plan.copies, plan.window_copies)
        if extended:
            self._model.extend(extended)
        for work in works:
            if (first := work.sequence.unrouted) is not None:
                work.experts = self._experts(work, range(first, work.end + len(work.draft)))
        unanswered = iter(picks)
        batches = (
            (self._model.read(spans), list(islice(unanswered, rows)))
            for spans, rows in _in_batches(read, self._model.read_rows)
        )
        return select_batches(self._backend, batches)

    def give_back(self, part: str, numbers: list[int]) -> None:
        free = set(numbers)
        starts = sorted(number for number in free if number - 1 not in free)
        stops = sorted(number + 1 for number in free if number + 1 not in free)
        for run in map(range, starts, stops):
            self._cache.give_back(part, run)

    def _experts(self, work: Work, positions: range) -> list[list[int]]:
        """A dense layer has zeros, as in vLLM and SGLang."""
        layers = [routing.layer for routing in self.layout.routings]
        found = cast(RoutedCache, self._cache).experts(
            [page.number for page in work.sequence.pages], positions
        )
        experts = torch.zeros(len(positions), *self.routing, dtype=found.dtype)
        experts[:, layers] = torch.unflatten(found, 1, (len(layers), -1))
        return experts.flatten(1).tolist()

    def _load(self, passes: Passes, weights: Tensors, decoder: Decoder) -> Loaded:
        with tracking("loading weights") as progress:
            model = self._backend.compile(passes, self._cache, self._rows, self.context, progress)
            return model, fingerprint(self._backend.identity, decoder, weights)

    def _warm_up(self) -> None:
        """One token through everything, so that whatever a back end does on first use is done now."""
        spans = [Span(0, [0], [0], [0], Carry(FRESH, 0, 1))]
        self._model.extend(spans)
        select(self._backend, self._model.read(spans), [Pick(Draw(Params(), 0), Report("raw", 1, (0,)))])


def _with_the_rest(span: Span, work: Work) -> Span:
    """With its window pages and its carry."""
    sequence = work.sequence
    window_pages = [0] * sequence.first_window + [unit.number for unit in sequence.windows]
    source, target = sequence.state.number if sequence.state else FRESH, sequence.target
    carry = Carry(source, target.number, work.end - span.start) if target else Carry()
    return span._replace(window_pages=window_pages, carry=carry)


def _in_batches(spans: list[Span], limit: int) -> Iterator[tuple[list[Span], int]]:
    """Runs of spans with at most `limit` rows, and their number of rows. A span is cut where needed."""
    batch: list[Span] = []
    rows = 0
    for start, tokens, pages, *_, adapter in spans:
        while tokens:
            taken = tokens[: limit - rows]
            batch.append(Span(start, taken, pages, adapter=adapter))
            rows, start, tokens = rows + len(taken), start + len(taken), tokens[len(taken) :]
            if rows == limit:
                yield batch, rows
                batch, rows = [], 0
    if batch:
        yield batch, rows
