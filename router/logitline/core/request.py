"""The one request that every dialect becomes, and the events that every reply is rendered from."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from logitline.core.reader import Reading
from logitline.core.reply_parts import Part
from logitline.core.scores import ScoreTable
from logitline.errors import RequestError
from logitline_protocol.lines import Begin, Live, Params, Scores

CONTEXT_EXCEEDED = "context_length_exceeded"

# A dialect's names for the BGEN keys, and for "prompt", "max_new", "n" and "stops".
Fields = Mapping[str, str]


class TextRules(Struct, frozen=True):
    stops: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special: bool = True


class Item(Struct):
    """One prompt and all that is asked of it. It gives `n` choices: samples, or beams."""

    ids: Sequence[int]
    max_new: int | None  # None runs to the end of the context
    params: Params
    n: int = 1
    text: TextRules = TextRules()
    name: str = ""  # for aborting it
    echoed: bool = False  # whether each choice repeats the prompt
    reading: Reading | None = None  # for a reply that has parts


class Request(Struct):
    """Items that passed validation, and the sequences that serve them."""

    items: list[Item]
    begins: list[Begin]
    fields: Fields
    width: int  # the most values that one position of the reply has
    open_ended: bool  # whether some item has no length of its own


class Finish(Struct):
    reason: Literal["stop", "length", "abort"]
    matched: str | int | None = None  # the stop string or stop token
    cached: int = 0
    compiled: int = 0
    beam_score: float | None = None
    cumulative_logprob: float | None = None
    calls: int = 0


class BeamStep(Struct):
    line: Live
    scores: list[Scores]  # one for each beam, if logprobs were asked for


class Delta(Struct):
    """What is new in one choice. A plain reply is one Delta for each choice."""

    choice: int  # prompt-major
    item: int
    text: str
    ids: Sequence[int]
    # These two are empty unless logprobs were asked for.
    offsets: Sequence[int]  # where each token starts in the choice's whole text, in characters
    scores: ScoreTable
    prompt_scores: ScoreTable | None  # from `prompt_start` on; None in all but a choice's first Delta
    finish: Finish | None
    parts: list[Part] | None = None  # instead of the text, if the item has a reading
    experts: "array[int] | None" = None  # of the new positions, if they were asked for
    step: BeamStep | None = None  # instead of any output, if the item's search is `live`: see live.py


class Usage(Struct):
    prompt: int = 0  # each prompt counts once, whatever its n
    completion: int = 0
    cached: int = 0
    reasoning: int = 0  # of the completion


def in_dialect(error: RequestError, fields: Fields) -> RequestError:
    """The same error, naming the field that the client wrote."""
    key = error.param or error.code
    if error.status != 400 or key is None or (error.param is None and key not in fields):
        return error
    field = fields.get(key, key)
    named = error.code == CONTEXT_EXCEEDED or f"`{field}`" in error.message
    return RequestError(
        error.message if named else f"`{field}`: {error.message}", param=field, code=error.code
    )
