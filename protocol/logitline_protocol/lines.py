"""One struct for each line of the protocol. docs/protocol.md gives their text."""

from array import array
from collections.abc import Sequence
from typing import Literal, final

from msgspec import Struct

from logitline_protocol.params import Feature as Feature
from logitline_protocol.params import GrammarKind as GrammarKind
from logitline_protocol.params import Mode as Mode
from logitline_protocol.params import Params as Params
from logitline_protocol.params import Specials as Specials

VERSION = 1
_LOWEST = -3.4028234663852886e38  # of float32

LogprobSupport = Literal["all", "first", "none"]
Reason = Literal["length", "stop", "cancel"]
ErrorCode = Literal["invalid", "grammar", "processor", "numeric", "draining", "version", "internal"]

# These say nothing against the request itself, so another replica may be tried.
RETRYABLE: frozenset[ErrorCode] = frozenset({"draining", "version", "internal"})


# Router to engine


class Hello(Struct):
    version: int = VERSION


class Begin(Struct):
    """BGEN. `max_new` counts the whole output, resumed ids included; 0 only scores."""

    slot: int
    max_new: int
    ids: Sequence[int]  # an engine gets a list
    params: Params = Params()


class Share(Struct):
    """Later BGENs on this connection may write `@number` for the text."""

    number: int
    text: str


class Unshare(Struct):
    number: int


class Stop(Struct):
    slot: int


class Ping(Struct):
    number: int


class Flush(Struct):
    """Forget the cached pages that no running slot uses."""

    number: int


class Load(Struct):
    """Serve other weights of the same shape, once the running slots have ended."""

    number: int
    model: str
    weight_version: str


class Stage(Struct):
    """Read weights while the old ones serve, for a LOAD with the same keys. Without a model, drop them."""

    number: int
    model: str = ""
    weight_version: str = ""


class Attach(Struct):
    """Read an adapter while the slots run, and hold it for this connection."""

    number: int
    path: str


class Detach(Struct):
    adapter: str


# Engine to router. These are final, so that `type(line) is Token` tells them apart.


@final
class Ready(Struct, frozen=True, kw_only=True):
    """What an engine can do. It answers HELLO, and comes again when the weights change."""

    version: int = VERSION
    slots: int  # 0: no batch slots, one request at a time
    ctx: int  # a slot needs len(prompt) + max(max_new - 1, 0) positions
    vocab: int
    logprobs: LogprobSupport
    max_top: int = 0
    features: frozenset[Feature] = frozenset()
    processors: frozenset[str] = frozenset()
    fingerprint: str = ""
    model: str = ""
    weight_version: str = "default"
    tokenizer: str = ""  # a digest of what each id spells; empty if the engine does not know
    end_ids: tuple[int, ...] = ()  # those that the checkpoint names; the engine does not act on them
    routing: tuple[int, ...] = ()  # with the feature `experts`: the layers, and the experts of each


@final
class Token(Struct):
    """T. `index` counts from the start of the output, so a resumed slot starts at `resume`."""

    slot: int
    index: int
    id: int


class Scores(Struct):
    """One position's logprobs: float32 values, -inf for a masked token."""

    logprob: float
    rank: int
    top_ids: list[int] = []  # best first, ties by id, masked tokens left out
    top_logprobs: list[float] = []
    named_ids: list[int] = []
    named_logprobs: list[float] = []


@final
class Logprob(Struct):
    """LP. Follows its T, or a LIVE, in which case `index` is a beam's place there."""

    slot: int
    index: int
    scores: Scores


@final
class PromptLogprob(Struct):
    """PLP. One for each prompt position from `prompt_start` on, in order, before any T or BEAM."""

    slot: int
    position: int
    scores: Scores


@final
class Experts(Struct):
    """EXP. Those that one position was routed to, layer by layer. It comes before the T that it led to."""

    slot: int
    position: int
    ids: list[int]


@final
class Live(Struct):
    """LIVE. The beams that go on after token `index`, best first. If asked for, an LP for each follows."""

    slot: int
    index: int
    parents: list[int]  # places in the LIVE before; 0 in the first
    ids: list[int]
    sums: list[float]  # of the raw logprobs


@final
class Beam(Struct):
    """BEAM. Opens one result of a beam search, best first; its T and LP lines follow from index 0."""

    slot: int
    index: int
    score: float
    cumulative: float  # the sum of the raw logprobs
    reason: Reason


def beam_score(cumulative: float, length: int, length_penalty: float) -> float:
    """A float32. The power is the C library's: see docs/exactness.md."""
    return array("f", [max(cumulative / length**length_penalty, _LOWEST)])[0]


@final
class Done(Struct):
    """DONE. With reason `stop`, the last T was one of `stop_ids`."""

    slot: int
    reason: Reason
    generated: int = 0  # T lines sent for this slot
    cached: int = 0  # prompt positions that came from the prefix cache
    compiled: int = 0  # kernel compilations while the slot was open


@final
class Error(Struct):
    """ERR."""

    slot: int
    code: ErrorCode
    text: str


class Status(Struct, kw_only=True):
    """An engine's load and counters."""

    steps: int = 0  # keeps rising while the engine has slots, unless it is stuck
    running: int = 0
    waiting: int = 0
    pages_used: int = 0
    pages_total: int = 0
    preemptions: int = 0
    loading: int = 0  # 1 while a LOAD is reading weights, when no step runs


@final
class Pong(Struct):
    number: int
    status: Status


@final
class Ok(Struct):
    """Answers FLUSH, STAGE, LOAD or ATTACH."""

    number: int
    adapter: str = ""  # after ATTACH: a digest of all in it that affects the bits


@final
class Fail(Struct):
    """Takes the place of OK. Nothing has changed."""

    number: int
    text: str


@final
class Bye(Struct):
    """The engine is closing this connection."""

    text: str = ""


Command = Hello | Begin | Share | Unshare | Stop | Ping | Flush | Load | Stage | Attach | Detach
SlotLine = Token | Logprob | PromptLogprob | Experts | Live | Beam | Done | Error
Reply = SlotLine | Ready | Pong | Ok | Fail | Bye
