"""What the engine asks of a device.

Every kernel keeps one rule: a row's result depends only on that row's inputs, through a fixed
order of operations.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from logitline_worker.backends.passes import Layout, Passes
from logitline_worker.backends.picks import PickResults, PickTable
from logitline_worker.graph.adapters import Delta, Site
from logitline_worker.graph.values import Graph

Selection = Any  # the results of one `select`, still on the device
HeldAdapter = Any  # an adapter on the device
FRESH = -1  # as a source: the zeros before a sequence's first position


class Carry(NamedTuple):
    """Where a span's recurrences start from, and where they are left. No other span writes to either."""

    source: int = FRESH
    target: int = 0  # which may be the source
    rows: int = 0  # the target gets the state after so many rows, at least one; any further rows are drafts


class Span(NamedTuple):
    """Consecutive positions of one sequence. A pass's rows are its spans' positions, in order."""

    start: int
    tokens: Sequence[int]
    # The sequence's page table, from position 0. The engine lends its own array("i") for the call.
    pages: Sequence[int]
    window_pages: Sequence[int] = ()  # likewise, with any number for those that the span cannot see
    carry: Carry = Carry()
    adapter: HeldAdapter = None


class PageCopy(NamedTuple):
    source: int
    target: int
    positions: int


class Capacity(NamedTuple):
    """A number for each part of the cache: how many there are, or the bytes of one."""

    pages: int
    window_pages: int = 0
    states: int = 0


class Cache(Protocol):
    def copy(self, pages: Sequence[PageCopy], window_pages: Sequence[PageCopy] = ()) -> None:
        """Copy the start of pages, one after another."""

    def give_back(self, part: str, numbers: range) -> None:
        """Nothing in these is needed, so their memory may return to the system. Capacity names the parts."""


class RoutedCache(Cache, Protocol):
    """That of a back end which has the op Route."""

    def experts(self, pages: Sequence[int], positions: range) -> Tensor:
        """[position, each of the layout's routings in turn], from a sequence's page table."""


class Model(Protocol):
    """A graph with its weights on the device, recorded once and run for each step's rows."""

    @property
    def read_rows(self) -> int:
        """The most positions whose logits are computed at a time."""

    def extend(self, spans: Sequence[Span]) -> None: ...

    def read(self, spans: Sequence[Span]) -> Tensor:
        """Logits, at the top of a buffer of twice `read_rows` that the next call reuses.

        It has no use for the spans' window pages and carries.
        """


class Backend(Protocol):
    @property
    def identity(self) -> str:
        """All that may change the bits on this side of the interface; part of the fingerprint."""

    @property
    def compilations(self) -> int:
        """Kernels compiled so far by this process."""

    @property
    def slots(self) -> int:
        """The sequences that should run at once by default."""

    @property
    def step_tokens(self) -> int:
        """The prompt tokens that a step should take by default."""

    @property
    def share_beside_streams(self) -> float:
        """The share of its prompt tokens that a step takes while sequences are generating."""

    @property
    def cheap_rows(self) -> int:
        """Up to this many rows, a step waits for its weights and more rows cost little."""

    @property
    def attended(self) -> int:
        """The cached positions that one step's generating sequences may read, all together."""

    @property
    def trial_tokens(self) -> int:
        """The length of a sequence that reaches all of its kernels' paths, or 0 if its bits need no trial."""

    @property
    def compiles_aside(self) -> bool:
        """Whether another thread may compile a graph like the one that is running."""

    @property
    def takes_adapters(self) -> bool: ...

    def for_drafts(self, quantized: bool) -> "Backend":
        """The same device and threads, in the compute type that runs a few rows of such weights fastest."""

    def prepare(self, graph: Graph) -> Passes:
        """Reads no weight. Raises LoadError, naming what this back end lacks."""

    def bytes_of(self, layout: Layout) -> Capacity: ...

    def cache_bytes(self, graph: Graph) -> int:
        """The default size of the cache, beside these weights. Raises LoadError if they cannot fit."""

    def cache(self, layout: Layout, capacity: Capacity) -> Cache: ...

    def compile(
        self, passes: Passes, cache: Any, rows: int, context: int, progress: Callable[[float], None]
    ) -> Model:
        """Read the weights, for this back end's `cache` and steps of up to `rows` rows."""

    def hold_adapter(self, sites: Sequence[Site], deltas: Sequence[Sequence[Delta]]) -> HeldAdapter:
        """A copy of each site's deltas, for any model with these sites. Steps may go on meanwhile."""

    def buffer(self, rows: int, width: int) -> Tensor:
        """Room for logits, as `select` takes them."""

    def select(self, logits: Tensor, table: PickTable) -> Selection:
        """Sample and select logprobs in place. Rows with edits may be left changed."""

    def collect(self, selections: Sequence[Selection]) -> list[PickResults]:
        """Bring a step's results to the host, in one transfer."""
