"""A row of a data set, whatever the format that it was kept in."""

import json
from typing import Any

from msgspec import Struct


class BadRow(Exception):
    """This row cannot be used, now or on another try."""


class Record(Struct, frozen=True):
    file: str
    number: int  # of the line, or in a table or an array of the row, from 1
    text: str  # one line of JSON, with bytes that are not UTF-8 as surrogate escapes
    fault: str = ""  # if the reader could not make JSON of it, and `text` is what it found
    done: float | None = None  # the share of the input up to here, where that is known

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}"

    def value(self) -> Any:
        if self.fault:
            raise BadRow(self.fault)
        try:
            self.text.encode()
            # Not msgspec: Python and pandas write NaN into fields that we only have to keep.
            return json.loads(self.text)
        except UnicodeEncodeError:
            raise BadRow("the line is not UTF-8: save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            raise BadRow(f"the line is not JSON: {error.msg} (column {error.colno})") from None
        except (ValueError, RecursionError):
            raise BadRow("the line has too long a number or too deep a nesting") from None
