"""What rank 0 and the other ranks tell each other beside the collectives. It is all plain data."""

from msgspec import Struct


class Message(Struct, array_like=True, tag=True):
    pass


class Beat(Message):
    """The sender lives."""


class Join(Message):
    release: str
    rank: int
    size: int


class Answer(Message):
    """To a Question."""

    number: int = 0
    text: str = ""


class Refusal(Message):
    """To a Question: the text of a LoadError."""

    reason: str


class Source(Struct, array_like=True):
    """A graph's Origin."""

    model: str
    revision: str | None
    context: int | None


class Question(Message):
    pass


class Open(Question):
    """The rank's back end, whose identity is the answer. The collectives are set up next."""

    model: str
    store_port: int


class Measure(Question):
    """The bytes that the whole model's cache may take, as far as this rank's memory goes."""

    source: Source


class Compile(Question):
    """The answer is the fingerprint. Rank 0 numbers models, caches and adapters, all in one series."""

    source: Source
    model: int
    cache: int  # which is made if it is new
    capacity: tuple[int, ...]
    rows: int
    context: int


class SentDelta(Struct, array_like=True):
    start: int
    rank: int
    down: bytearray  # both in float32
    up: bytearray
    scale: float


class Hold(Question):
    adapter: int
    deltas: list[list[SentDelta]]


class SentSpan(Struct, array_like=True):
    start: int
    tokens: list[int]
    pages: bytes  # both in int32
    window_pages: bytes
    carry: tuple[int, ...]
    adapter: int | None


class Extend(Message):
    model: int
    spans: list[SentSpan]


class Read(Message):
    model: int
    spans: list[SentSpan]


class Copy(Message):
    cache: int
    pages: list[tuple[int, int, int]]
    window_pages: list[tuple[int, int, int]]


class GiveBack(Message):
    cache: int
    part: str
    start: int
    stop: int


class Drop(Message):
    number: int


class Watch(Message):
    """The start is over: from now on, a rank that is silent for so long is given up."""

    seconds: float


class Leave(Message):
    """The group ends. A reason makes it a failure."""

    reason: str = ""


Order = Extend | Read | Copy | GiveBack | Drop
AnyMessage = Beat | Join | Answer | Refusal | Open | Measure | Compile | Hold | Order | Watch | Leave
