"""What a layer remembers of earlier positions."""

from dataclasses import dataclass

PAGE_SIZE = 32  # positions


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


@dataclass(frozen=True)
class KeyValues:
    """Keys and values for each position. Several layers may attend to the same ones."""

    number: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class Routing:
    """The experts that one layer chose for each position, best first. Only those who ask read them."""

    layer: int
    chosen: int


@dataclass(frozen=True)
class Recurrence:
    """Values that each position replaces. They are zeros before a sequence's first."""

    number: int
    size: int
