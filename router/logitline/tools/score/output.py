"""The output file and the side file that says what it was scored with."""

import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from logitline.errors import StartupError
from logitline.tools.score.rows import BadRow, Row, Task

FORMAT = 2  # in 1, a row's fields did not say how it is tokenized

_WAY_OUT = "delete it or choose another output file"
_STREAM = re.compile(r"-|/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")
_OTHER_FORMAT = re.compile(
    r"\.(gz|gzip|tgz|bz2|xz|lzma|lz4|zst|zstd|br|zip|7z|tar"
    r"|parquet|pq|arrow|feather|orc|avro|csv|tsv|xlsx?|np[yz]|pt|pkl|pickle|h5|hdf5|safetensors|sqlite3?|db)",
    re.IGNORECASE,
)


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


class _Versioned(Struct):
    format: int


class Output:
    """Changes nothing on disk until `begin`."""

    def __init__(self, path: Path, file: BinaryIO, options: Options) -> None:
        self._path = path
        self._side = _side_of(path)
        self._file = file
        self._options = options
        self._kept = 0
        # For each form of row, the last one that was scored, with its result.
        self.samples: dict[type[Task], tuple[Row, dict[str, Any]]] = {}
        earlier = self._read_side()
        self._earlier = earlier if os.fstat(file.fileno()).st_size else None
        if self._earlier is None and file.read(1):
            raise StartupError(f"{path} holds other work (there is no {self._side.name}): {_WAY_OUT}")
        if self._earlier and self._earlier.options != options:
            old = self._earlier.options
            flags = f"--field {old.field} --top-k {old.top_k} --temperature {old.temperature}"
            raise StartupError(f"{path} was scored with {flags}: give the same options, or {_WAY_OUT}")

    def skip_finished(self, rows: Iterator[Row], report: Callable[[Row, str | None], None]) -> None:
        """Take from `rows` those that the file already answers, and report each with its error, if any."""
        for line in self._file:
            if not line.endswith(b"\n"):
                break  # cut off by the interruption
            row = next(rows, None)
            if row is None:
                raise StartupError(f"{self._path} has more rows than the input: {_WAY_OUT}")
            result = _result_in(line, row)
            if result is None:
                raise StartupError(f"{self._path} does not match line {row.number} of the input: {_WAY_OUT}")
            report(row, result.get("error"))
            self._kept += len(line)
            if "token_ids" in result:
                with suppress(BadRow):
                    self.samples[row.form()] = row, result

    def provenance(self, fingerprint: str, can_sanitize: bool) -> Provenance:
        """An output goes on by the rules that it was begun with."""
        earlier = self._earlier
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
        return StartupError(f"{self._path} {text}, or {_WAY_OUT}")

    def begin(self, provenance: Provenance) -> None:
        if self._earlier is None:
            with self._side.open("wb") as side:
                side.write(msgspec.json.encode(provenance) + b"\n")
                side.flush()
                os.fsync(side.fileno())
        self._file.truncate(self._kept)

    def append(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()

    def _read_side(self) -> Provenance | None:
        # An empty one is what an interruption inside `begin` leaves.
        if not (self._side.exists() and (data := self._side.read_bytes())):
            return None
        try:
            if msgspec.json.decode(data, type=_Versioned).format > FORMAT:
                raise StartupError(f"{self._side} is from a newer logitline: upgrade, or {_WAY_OUT}")
            return msgspec.json.decode(data, type=Provenance)
        except ValueError:
            raise StartupError(f"{self._side} was not written by `logitline score`: {_WAY_OUT}") from None


def _side_of(path: Path) -> Path:
    return path.with_name(path.name + ".meta.json")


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
    if path.exists() and not path.is_file():
        raise StartupError(f"{path} must be a regular file, so that the run can be resumed")
    # What was once begun under such a name can still be finished.
    if not (path.exists() and _side_of(path).exists()):
        if _STREAM.fullmatch(str(path)):
            raise StartupError(f"the output cannot be {path}: name a file, so that the run can be resumed")
        if _OTHER_FORMAT.fullmatch(path.suffix):
            raise StartupError(f"the output is plain JSON Lines, and not {path.suffix}: name it *.jsonl")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another `logitline score` is writing {path}") from None
        file.seek(0)
        yield Output(path, file, options)
