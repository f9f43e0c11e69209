"""The ops beside sums and products. backends/reference.py says exactly what each computes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from logitline_worker.graph.adapters import Layer
from logitline_worker.graph.rotary import Rotary
from logitline_worker.graph.state import KeyValues, Recurrence, Routing
from logitline_worker.graph.values import Op, Value
from logitline_worker.graph.weight import Weight


class Activation(NamedTuple):
    name: Literal["silu", "gelu", "gelu_tanh", "sigmoid", "softcap", "clamped_silu"]
    limit: float = 0.0  # of the last two
    slope: float = 1.0  # of the sigmoid in the last


@dataclass(frozen=True)
class Embed(Op):
    table: Weight
    by: Literal["token", "position"] = "token"

    @property
    def width(self) -> int:
        return self.table.shape[1]


@dataclass(frozen=True)
class Linear(Op):
    x: Value
    weight: Weight
    bias: Weight | None = None
    layers: tuple[Layer, ...] = ()  # those that an adapter may change

    @property
    def width(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True)
class Norm(Op):
    """Of each `size` columns by themselves: RMS norm, or layer norm where there is a bias."""

    x: Value
    size: int
    epsilon: float
    weight: Weight | None = None
    bias: Weight | None = None


@dataclass(frozen=True)
class Activate(Op):
    x: Value
    activation: Activation
    gated: bool = False  # the first half of x, activated, times the second

    @property
    def width(self) -> int:
        return self.x.width // (1 + self.gated)


@dataclass(frozen=True)
class Rotate(Op):
    """Each head, by its position."""

    x: Value
    rotary: Rotary


@dataclass(frozen=True)
class Store(Op):
    keys: Value
    values: Value
    state: KeyValues

    @property
    def width(self) -> int:
        return 0


@dataclass(frozen=True)
class Attend(Op):
    """Causally, to what has been stored. Neighbouring query heads share a head of keys and values."""

    queries: Value
    state: KeyValues
    scale: float
    window: int = 0  # positions that a query sees, its own included; 0 is all
    softcap: float = 0.0  # bounds the scores; 0 is off
    sinks: Weight | None = None  # for each head, one more score, whose value is 0


@dataclass(frozen=True)
class Route(Op):
    """The numbers of a row's best experts, in rising order, and then their weights. Ties go to the lower."""

    logits: Value
    chosen: int
    renormalized: bool  # whether the softmax is over the chosen experts alone
    scales: Weight | None = None  # for each expert, a factor on its weight
    layer: int = 0

    @property
    def state(self) -> Routing:
        return Routing(self.layer, self.chosen)

    @property
    def width(self) -> int:
        return 2 * self.chosen


@dataclass(frozen=True)
class Experts(Op):
    """The weighted sum, in the route's order, of gated MLPs."""

    x: Value
    route: Value
    activation: Activation
    up: Weight  # [experts, gates and then as many up projections, inputs]
    down: Weight  # [experts, outputs, gates]
    up_bias: Weight | None = None
    down_bias: Weight | None = None
    # As a Linear's: of each expert's up, and then of each one's down.
    layers: tuple[tuple[Layer, ...], ...] = ()

    @property
    def width(self) -> int:
        return self.down.shape[1]


@dataclass(frozen=True)
class Convolve(Op):
    """Each column with its own values at the latest positions, and then SiLU."""

    x: Value
    taps: Weight  # [columns, positions], the oldest first
    state: Recurrence  # the inputs at those positions, but for the newest


@dataclass(frozen=True)
class DeltaRule(Op):
    """Gated DeltaNet's recurrence, position by position. Neighbouring value heads share queries and keys."""

    values: Value
    queries: Value
    keys: Value
    forget: Value  # these two have one column for each value head
    write: Value
    log_rate: Weight  # and these one value
    forget_bias: Weight
    key_size: int
    state: Recurrence  # [value heads, key_size, value size]
