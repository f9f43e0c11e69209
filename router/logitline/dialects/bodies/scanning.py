"""Look over a JSON body without building its objects, which take up to forty times its size."""

import re
from typing import Any

import msgspec
import numpy as np

from logitline.errors import RequestError
from logitline.limits import Limits
from logitline_protocol.shared import SharedIds

_PIECE = 2**18
_QUOTE, _OPEN, _CLOSE, _DIGIT, _COMMA = 0, 1, -1, 2, 3
_MARKED = b'"[{]}0123456789,'
_MARKS = bytes.maketrans(
    _MARKED, np.array([_QUOTE, _OPEN, _OPEN, _CLOSE, _CLOSE, *[_DIGIT] * 10, _COMMA], np.int8).tobytes()
)
_UNMARKED = bytes(set(range(256)) - set(_MARKED))
_IDS = re.compile(rb"\[[\d,\s]*+\]")
_LISTS_OF_IDS = re.compile(rb"\[(?:[\s,]*+\[[\d,\s]*+\])++\s*\]")
_NEXT_COMMA = re.compile(rb",|$")


def count_numbers(body: bytes, limits: Limits) -> int:
    """Refuses deep nesting and swarms of strings and containers on the way."""
    numbers = items = depth = 0
    in_text, escape, last = False, b"", _COMMA
    for start in range(0, len(body), _PIECE):
        piece = (escape + body[start : start + _PIECE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * piece.endswith(b"\\")
        marks = np.frombuffer(piece.translate(_MARKS, _UNMARKED), np.int8)
        quoted = np.logical_xor.accumulate(np.append(in_text, marks == _QUOTE))
        in_text = quoted[-1]
        marks = np.append(np.int8(last), marks[~quoted[1:]])  # which leaves a text's closing quote
        numbers += int(np.count_nonzero((marks[1:] == _DIGIT) & (marks[:-1] != _DIGIT)))
        last, steps = marks[-1], marks[1:][marks[1:] < _DIGIT]
        items += int(np.count_nonzero(steps >= 0))
        if items > limits.max_json_items:
            raise RequestError(
                f"The body has more than {limits.max_json_items} strings, arrays and objects "
                "(max_json_items)."
            )
        if depth + steps.cumsum().max(initial=0) > limits.max_json_depth:
            raise RequestError(
                f"The body is nested deeper than {limits.max_json_depth} levels (max_json_depth)."
            )
        depth += int(steps.sum())
    return numbers


def id_arrays(value: msgspec.Raw) -> SharedIds | list[SharedIds] | None:
    """Valid JSON as an array of token ids, or as a list of those; None if it is anything else."""
    text = memoryview(value)
    try:
        if _IDS.fullmatch(text):
            return _array(text[1:-1])
        if _LISTS_OF_IDS.fullmatch(text):
            return [_array(text[found.start() + 1 : found.end() - 1]) for found in _IDS.finditer(text, 1)]
    except (OverflowError, msgspec.ValidationError):  # no vocabulary has such an id
        pass
    return None


def _array(text: memoryview) -> SharedIds:
    ids, start = SharedIds("i"), 0
    while start < len(text):
        comma: Any = _NEXT_COMMA.search(text, min(start + _PIECE, len(text)))
        ids.fromlist(msgspec.json.decode(b"[%b]" % bytes(text[start : comma.start()])))
        start = comma.start() + 1
    return ids
