"""The output file and the side file that says what it was scored with."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from logitline.errors import StartupError
from logitline.tools.files.output import Resumable, open_resumable
from logitline.tools.files.records import BadRow
from logitline.tools.score.rows import Row, Task

FORMAT = 2  # in 1, a row's fields did not say how it is tokenized


class Options(Struct, frozen=True, kw_only=True):
    field: str = "logprobs"
    top_k: int = 0
    temperature: float = 1.0


class Provenance(Struct, frozen=True, kw_only=True):
    """The side file. With the input, it decides every byte of the output."""

    format: int
    fingerprint: str
    options: Options
    sanitize_control_tokens: bool = False  # for chats that do not say


class Output:
    def __init__(self, file: Resumable[Provenance], options: Options) -> None:
        self._file = file
        self._options = options
        # For each form of row, the last one that was scored, with its result.
        self.samples: dict[type[Task], tuple[Row, dict[str, Any]]] = {}
        if file.earlier and (old := file.earlier.options) != options:
            flags = f"--field {old.field} --top-k {old.top_k} --temperature {old.temperature}"
            raise file.refusal(f"was scored with {flags}: give the same options")

    def skip_finished(self, rows: Iterator[Row], report: Callable[[Row, str | None], None]) -> None:
        """Take from `rows` those that the file already answers, and report each with its error, if any."""
        for row, result in self._file.finished(rows, _result_in):
            report(row, result.get("error"))
            if "token_ids" in result:
                with suppress(BadRow):
                    self.samples[row.form()] = row, result

    def provenance(self, fingerprint: str, can_sanitize: bool) -> Provenance:
        """An output goes on by the rules that it was begun with."""
        earlier = self._file.earlier
        if earlier is None:
            return Provenance(
                format=FORMAT,
                fingerprint=fingerprint,
                options=self._options,
                sanitize_control_tokens=can_sanitize,
            )
        if earlier.fingerprint != fingerprint:
            raise self.refusal(
                f"was scored under the fingerprint {earlier.fingerprint}, "
                f"and this model has {fingerprint}: resume with the same model and adapter"
            )
        if earlier.sanitize_control_tokens and not can_sanitize:
            raise self.refusal("was scored with sanitize_control_tokens, which this server lacks: upgrade it")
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
def open_output(path: Path, options: Options) -> Iterator[Output]:
    with open_resumable(path, "score", Provenance, FORMAT) as file:
        yield Output(file, options)
