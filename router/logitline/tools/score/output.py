"""The output file and the side file that says what it was scored with."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from logitline.errors import StartupError
from logitline.tools.score.rows import Row

FORMAT = 1

_WAY_OUT = "delete it or choose another output file"


class Options(Struct, frozen=True, kw_only=True):
    field: str = "logprobs"
    top_k: int = 0
    temperature: float = 1.0


class Provenance(Struct, frozen=True, kw_only=True):
    """The side file. With the input, it decides every byte of the output."""

    format: int
    fingerprint: str
    options: Options


class _Versioned(Struct):
    format: int


class Output:
    """Changes nothing on disk until `begin`."""

    def __init__(self, path: Path, file: BinaryIO, options: Options) -> None:
        self._path = path
        self._side = path.with_name(path.name + ".meta.json")
        self._file = file
        self._options = options
        self._kept = 0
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

    def begin(self, fingerprint: str) -> None:
        if self._earlier is None:
            provenance = Provenance(format=FORMAT, fingerprint=fingerprint, options=self._options)
            with self._side.open("wb") as side:
                side.write(msgspec.json.encode(provenance) + b"\n")
                side.flush()
                os.fsync(side.fileno())
        elif self._earlier.fingerprint != fingerprint:
            raise StartupError(
                f"{self._path} was scored under the fingerprint {self._earlier.fingerprint}, "
                f"and this model has {fingerprint}: resume with the same model, or {_WAY_OUT}"
            )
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
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another `logitline score` is writing {path}") from None
        file.seek(0)
        yield Output(path, file, options)
