"""What the model code and the sampler ask of a device.

Every kernel keeps one rule: a row's result depends only on that row's inputs, through a fixed
order of operations.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from logitline_worker.kernels.picks import PickResults, PickTable
from logitline_worker.scheduling.pages import PageCopy

Activation = Literal["silu", "gelu"]  # gelu is the tanh form
Matrix = Any  # a back end's own form of a weight matrix and its bias
Selection = Any  # the results of one `select`, still on the device


class Span(NamedTuple):
    """Consecutive positions of one sequence. A program's rows are its spans' positions, in order."""

    start: int
    tokens: Sequence[int]
    pages: Sequence[int]  # the sequence's page table, from position 0


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm where there is a bias."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float


@dataclass(frozen=True)
class Attention:
    """One layer's attention. A row of `qkv` holds the query heads, the key heads, the value heads."""

    layer: int
    window: int  # positions that a query sees, its own included; 0 is all
    rotary: Tensor | None  # [position, head_size]: the cosines of a head's first half, then the sines
    query_norm: Norm | None
    key_norm: Norm | None


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden_size: int


class Cache(Protocol):
    """Pages of keys and values, and for each position the state that enters the last attention."""

    def copy(self, copies: Sequence[PageCopy]) -> None:
        """Copy the start of pages, one after another."""

    def give_back(self, pages: range) -> None:
        """Nothing in these pages is needed, so their memory may return to the system."""


class Program(Protocol):
    """A list of kernels, recorded once and run for each step's rows."""

    def embed(self, table: Matrix, out: Tensor) -> None:
        """out = table[token]"""

    def add_positions(self, table: Matrix, out: Tensor) -> None:
        """out += table[position]"""

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None: ...

    def matmul(self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False) -> None:
        """out = matrix applied to x, with its bias and activation; or out += that."""

    def store_kv(self, qkv: Tensor, attention: Attention) -> None:
        """Norm and rotate the keys, and write keys and values to the cache."""

    def attend(self, qkv: Tensor, attention: Attention, out: Tensor) -> None:
        """Norm and rotate the queries, and attend causally to the cache. Only queries are read."""

    def stash(self, residual: Tensor, qkv: Tensor) -> None:
        """Write the residual stream and the queries to the cache."""

    def unstash(self, residual: Tensor, qkv: Tensor) -> None:
        """Read back what `stash` wrote for these positions."""

    def run(self, spans: Sequence[Span]) -> None: ...


class Backend(Protocol):
    @property
    def identity(self) -> str:
        """All that may change the bits on this side of the interface; part of the fingerprint."""

    @property
    def compilations(self) -> int:
        """Kernels compiled so far by this process."""

    @property
    def step_tokens(self) -> int:
        """The prompt tokens that a step should take by default."""

    @property
    def cheap_rows(self) -> int:
        """Up to this many rows, a step waits for its weights and more rows cost little."""

    def logit_rows(self, vocabulary: int) -> int:
        """The most positions whose logits are computed at a time."""

    def matrix(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Matrix:
        """Take over an [outputs, inputs] matrix in the checkpoint's own type.

        A gated matrix is the gate stacked on the up projection, and gives activation(gate) * up.
        """

    def constant(self, values: Tensor) -> Tensor:
        """Take over a small tensor, as float32."""

    def buffer(self, rows: int, width: int, *, precise: bool = False) -> Tensor:
        """Room for activations: float32 if `precise`, else of the compute type."""

    def affordable_pages(self, shape: CacheShape) -> int:
        """The default size of the cache, asked once the weights are in place."""

    def cache(self, shape: CacheShape, pages: int) -> Cache: ...

    def program(self, cache: Any, rows: int) -> Program:
        """An empty program over this back end's `cache`, for up to `rows` rows a run."""

    def select(self, logits: Tensor, table: PickTable) -> Selection:
        """Sample and select logprobs in place. Rows with edits may be left changed."""

    def collect(self, selections: Sequence[Selection]) -> list[PickResults]:
        """Bring a step's results to the host, in one transfer."""
