"""One struct for each line of the protocol. docs/protocol.md gives their text."""

from collections.abc import Sequence
from typing import Literal, final

from msgspec import Struct
from msgspec.structs import replace

VERSION = 1

Mode = Literal["raw", "scaled", "processed"]
LogprobSupport = Literal["all", "first", "none"]
GrammarKind = Literal["json_schema", "regex", "choice", "lark", "ebnf", "composed"]
Reason = Literal["length", "stop", "cancel"]
Specials = Literal["skip", "spell"]
Feature = Literal[
    "exact", "prompt", "ids", "beams", "grammar", "flush", "load", "share", "lark", "banned",
    "adapters", "stage", "experts", "live",
]  # fmt: skip
ErrorCode = Literal["invalid", "grammar", "processor", "numeric", "draining", "version", "internal"]

# These say nothing against the request itself, so another replica may be tried.
RETRYABLE: frozenset[ErrorCode] = frozenset({"draining", "version", "internal"})


class Params(Struct, frozen=True, kw_only=True):
    """The keys of BGEN. Together with the ids they decide every bit of the reply."""

    seed: int = 0
    choice: int = 0  # which of a request's n samples this is
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bias: tuple[tuple[int, float], ...] = ()
    allowed: tuple[int, ...] = ()  # empty allows every id
    banned: tuple[
        tuple[int, ...], ...
    ] = ()  # each one's last id is masked after output that ends in the rest
    min_tokens: int = 0  # stop_ids are masked until the output is this long
    stop_ids: tuple[int, ...] = ()  # the router adds the end-of-sequence ids; an engine adds none

    logprobs: int | None = None  # LP lines, with this many alternatives
    mode: Mode = "raw"
    ids: tuple[int, ...] = ()  # named ids, reported on every LP and PLP line in this order
    prompt_logprobs: int | None = None  # PLP lines, with this many alternatives
    prompt_mode: Literal["raw", "scaled"] = "raw"
    prompt_start: int = 1  # the first position with a PLP line; position 0 has no logprob

    processor: str = ""
    processor_params: str = ""  # a JSON object
    grammar_kind: GrammarKind | None = None
    grammar: str = ""  # its source; for `composed`, a JSON object {NAME: [KIND, SOURCE], ...}

    beams: int = 0  # the width of a beam search; 0 samples
    length_penalty: float = 1.0
    beam_stops: tuple[str, ...] = ()  # texts that finish a beam, which only the search can act on
    beam_specials: Specials = "skip"  # special tokens, in the text that beam_stops see
    live: int = 0  # 1 asks for a LIVE line at each step of the search

    resume: int = 0  # the last so many ids are output that was already delivered
    salt: str = ""  # requests share cached pages only under an equal salt
    fingerprint: str = ""  # if given, an engine with another one answers ERR version
    adapter: str = ""  # the digest of one that this connection has attached
    experts: int | None = None  # EXP lines, from this position on


def without_prompt_logprobs(params: Params) -> Params:
    named = () if params.logprobs is None else params.ids
    return replace(params, prompt_logprobs=None, prompt_mode="raw", prompt_start=1, ids=named)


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
    score: float  # cumulative / length ** length_penalty
    cumulative: float  # the sum of the raw logprobs
    reason: Reason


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
