"""The text of the values on a line. Every reader raises ValueError on text that it cannot read."""

import re
from array import array
from collections.abc import Iterator, Sequence
from string import punctuation
from typing import Annotated, Any, TypeVar
from urllib.parse import quote, unquote

from msgspec import Meta, Raw, json

from logitline_protocol.shared import Ids

_Id = Annotated[int, Meta(ge=0)]
_Group = TypeVar("_Group")

# Lists are rewritten as JSON, whose parser is several times faster than int() and float() in a loop.
_IDS = json.Decoder(list[_Id])
_PAIRS = json.Decoder(list[tuple[_Id, float]])
_RUNS = json.Decoder(list[tuple[_Id, ...]])

_READABLE = " " + punctuation.replace("%", "")
_LOOSE_SPACE = re.compile(r"^ | $| (?= )")  # a reader takes any run of spaces for one separator
_PIECE = 2**18  # characters that are parsed in one call, during which no other thread can answer PING


class Reference:
    """`@number`, in the place of a key's value or of some ids."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __str__(self) -> str:
        return f"@{self.number}"


_ID_WRITER = json.Encoder(enc_hook=lambda value: Raw(str(value)) if type(value) is Reference else list(value))


def read_natural(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{text[:40]!r} is not a whole number")
    return int(text)


def read_integer(text: str) -> int:
    return -read_natural(text[1:]) if text[:1] == "-" else read_natural(text)


def read_float32(text: str) -> float:
    return array("f", [float(text)])[0]


def write_ids(ids: Sequence[int]) -> str:
    if type(ids) is Ids:
        return ",".join(map(write_ids, ids.runs))
    return _ID_WRITER.encode(ids)[1:-1].decode()


def read_ids(text: str) -> list[int]:
    ids: list[int] = []
    for piece in _pieces(text):
        ids += _IDS.decode(f"[{piece}]")
    return ids


def read_pairs(text: str) -> list[tuple[int, float]]:
    """Read `id:value,id:value`."""
    return _read_groups(text, _PAIRS)


def read_runs(text: str) -> list[tuple[int, ...]]:
    """Read `id:id:id,id`."""
    return _read_groups(text, _RUNS)


def _read_groups(text: str, decoder: "json.Decoder[list[_Group]]") -> list[_Group]:
    groups: list[_Group] = []
    for piece in _pieces(text):
        groups += decoder.decode("[[" + piece.replace(",", "],[").replace(":", ",") + "]]")
    return groups


def _pieces(text: str) -> Iterator[str]:
    """A list's text, cut at commas."""
    start = 0
    while 0 < (end := text.find(",", start + _PIECE)) < len(text) - 1:
        yield text[start:end]
        start = end + 1
    if text:
        yield text[start:]


def write_logprobs(ids: Sequence[int], logprobs: Sequence[float]) -> str:
    interleaved: list[Any] = [None] * (2 * len(ids))
    interleaved[::2] = ids
    interleaved[1::2] = logprobs
    return ("%d:%.9g," * len(ids) % tuple(interleaved))[:-1]


def read_logprobs(text: str) -> tuple[list[int], list[float]]:
    if not text:
        return [], []
    # JSON has no infinity, but float32 overflows to it. And JSON's integer -0 would lose its sign.
    spelled = (text + ",").replace(":-inf,", ":-1e39,").replace(":-0,", ":-0.0,")
    ids, logprobs = zip(*read_pairs(spelled[:-1]), strict=True)
    return list(ids), array("f", logprobs).tolist()


def write_text(text: str) -> str:
    """Percent-encode the value of a key."""
    if text.isascii() and text.isalnum():  # as the fingerprint in every BGEN is
        return text
    return quote(text, safe="/", errors="surrogatepass")


def write_message(text: str) -> str:
    """Percent-encode the text that ends a line, which may keep its spaces and punctuation."""
    encoded = quote(text, safe=_READABLE, errors="surrogatepass")
    return _LOOSE_SPACE.sub("%20", encoded)


def read_text(text: str) -> str:
    return unquote(text, errors="surrogatepass")
