"""The output file and the side file that says what it was scored with."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from logitline.errors import StartupError
from logitline.tools.files.output import Resumable, open_resumable
from logitline.tools.files.records import BadRow
from logitline.tools.score.forms import Task
from logitline.tools.score.options import Options
from logitline.tools.score.rows import Row

# In 1, a row's fields did not say how it is tokenized. Up to 2, TRL's forms were bad rows.
FORMAT = WITH_WINDOWS = 3


class Provenance(Struct, frozen=True, kw_only=True):
    """The side file. With the input, it decides every byte of the output."""

    format: int
    fingerprint: str
    options: Options
    sanitize_control_tokens: bool = False  # for chats that do not say
    window: int | None = None  # what `options` came to


class Output:
    def __init__(self, file: Resumable[Provenance], options: Options) -> None:
        self._file = file
        self._options = options
        self.format = file.earlier.format if file.earlier else FORMAT
        # For each form of row, the last one that was scored, with its result.
        self.samples: dict[type[Task], tuple[Row, dict[str, Any]]] = {}
        if file.earlier and (flags := file.earlier.options.flags_unlike(options)):
            raise file.refusal(f"was scored with {flags}: give the same options")

    def finished(self, rows: Iterator[Row]) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Take from `rows` those that the file already answers, with their results."""
        for row, result in self._file.finished(rows, _result_in):
            if "error" not in result:
                with suppress(BadRow):
                    self.samples[row.form()] = row, result
            yield row, result

    def provenance(self, fingerprint: str, can_sanitize: bool, window: int | None = None) -> Provenance:
        """An output goes on by the rules that it was begun with."""
        earlier = self._file.earlier
        if earlier is None:
            return Provenance(
                format=FORMAT,
                fingerprint=fingerprint,
                options=self._options,
                sanitize_control_tokens=can_sanitize,
                window=window,
            )
        if earlier.fingerprint != fingerprint:
            raise self.refusal(
                f"was scored under the fingerprint {earlier.fingerprint}, "
                f"and this model has {fingerprint}: resume with the same model and adapter"
            )
        if earlier.sanitize_control_tokens and not can_sanitize:
            raise self.refusal("was scored with sanitize_control_tokens, which this server lacks: upgrade it")
        if earlier.window != window:
            raise self.refusal(f"was scored in windows of {earlier.window} tokens: resume with that context")
        return earlier

    def refusal(self, text: str) -> StartupError:
        return self._file.refusal(text)

    def begin(self, provenance: Provenance) -> None:
        self._file.begin(provenance)

    def append(self, line: bytes) -> None:
        self._file.append(line)


def _result_in(line: bytes, row: Row) -> dict[str, Any] | None:
    """The result in a line of output, or None if that line was not written for this row."""
    if not line.startswith(row.opening):
        return None
    try:
        result: dict[str, Any] = json.loads(b"{" + line[len(row.opening) : -2])
    except ValueError:
        return None
    return result


@contextmanager
def open_output(path: Path, options: Options, command: str = "score") -> Iterator[Output]:
    with open_resumable(path, command, Provenance, FORMAT) as file:
        yield Output(file, options)
