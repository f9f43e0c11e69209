"""A loaded model with its cache: runs a step's plan and answers its picks."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec

from logitline_protocol.engine import LoadError
from logitline_protocol.lines import Params
from logitline_worker.kernels.interface import Backend, Span
from logitline_worker.model.checkpoint import Checkpoint
from logitline_worker.model.transformer import Transformer
from logitline_worker.model.weights import load_weights
from logitline_worker.progress import track
from logitline_worker.sampling.pick import Draw, Outcome, Pick, Report
from logitline_worker.sampling.selection import select, select_batches
from logitline_worker.scheduling.pages import PAGE_SIZE, PageCopy, pages_for
from logitline_worker.scheduling.scheduler import Work


class Runner:
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, rows: int, context: int | None, kv_tokens: int | None
    ) -> None:
        self._backend, self._rows = backend, rows
        self._declared = architecture = checkpoint.architecture
        if context and context > architecture.context:
            raise LoadError(f"--context {context} is more than the model's {architecture.context}")
        if context and kv_tokens and context > kv_tokens:
            raise LoadError(f"--context {context} does not fit --kv-tokens {kv_tokens}")
        weights = load_weights(checkpoint, backend, self._layer_numbers())
        shape = architecture.cache_shape
        self.pages = (
            pages_for(kv_tokens)
            if kv_tokens
            else max(backend.affordable_pages(shape), pages_for(context or 1))
        )
        # A sequence must fit the cache by itself, or preempting the others would not help it.
        usable = min(context or architecture.context, self.pages * PAGE_SIZE)
        self.architecture = msgspec.structs.replace(architecture, context=usable)
        self._cache = backend.cache(shape, self.pages)
        self._start(checkpoint, Transformer(self.architecture, weights, backend, self._cache, rows))

    def replace_weights(self, checkpoint: Checkpoint) -> None:
        """The old weights stay if this raises LoadError. Otherwise the cache's contents are void."""
        for field in self._declared.__struct_fields__:
            if getattr(checkpoint.architecture, field) != getattr(self._declared, field):
                raise LoadError(f"{checkpoint.name} differs from the model being served in its {field}")
        weights = load_weights(checkpoint, self._backend, self._layer_numbers())
        self._start(
            checkpoint, Transformer(self.architecture, weights, self._backend, self._cache, self._rows)
        )

    def run(self, copies: list[PageCopy], works: list[Work], picks: list[Pick]) -> list[Outcome]:
        """`picks` are in the order of the works: the scored positions of each, then its sampled ones."""
        extended, read = [], []
        for work in works:
            ids, start, scored = work.sequence.ids, work.sequence.computed, work.scored
            pages = [page.number for page in work.sequence.pages]
            if tokens := ids[start : work.end] + work.draft:
                extended.append(Span(start, tokens, pages))
            if scored:
                read.append(Span(scored.start, ids[scored.start : scored.stop], pages))
            if work.samples:
                read.append(Span(len(ids) - 1, [ids[-1], *work.draft], pages))
        if copies:
            self._cache.copy(copies)
        if extended:
            self._transformer.extend(extended)
        unanswered = iter(picks)
        batches = (
            (self._transformer.read(spans), list(islice(unanswered, rows)))
            for spans, rows in _in_batches(read, self._transformer.read_rows)
        )
        return select_batches(self._backend, batches)

    def give_back(self, pages: range) -> None:
        self._cache.give_back(pages)

    def _layer_numbers(self) -> Iterable[int]:
        return track(len(self._declared.windows), "loading weights")

    def _start(self, checkpoint: Checkpoint, transformer: Transformer) -> None:
        self._transformer = transformer
        covered = (self._backend.identity, self._declared, checkpoint.digest)
        self.fingerprint = hashlib.sha256(msgspec.json.encode(covered)).hexdigest()[:16]
        # One token through everything, so that whatever a back end does on first use is done now.
        spans = [Span(0, [0], [0])]
        transformer.extend(spans)
        select(self._backend, transformer.read(spans), [Pick(Draw(Params(), 0), Report("raw", 1, (0,)))])


def _in_batches(spans: list[Span], limit: int) -> Iterator[tuple[list[Span], int]]:
    """Runs of spans with at most `limit` rows, and their number of rows. A span is cut where needed."""
    batch: list[Span] = []
    rows = 0
    for start, tokens, pages in spans:
        while tokens:
            taken = tokens[: limit - rows]
            batch.append(Span(start, taken, pages))
            rows, start, tokens = rows + len(taken), start + len(taken), tokens[len(taken) :]
            if rows == limit:
                yield batch, rows
                batch, rows = [], 0
    if batch:
        yield batch, rows
