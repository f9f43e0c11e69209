"""An output with one line for each row, and the side file that says what it was made with."""

import fcntl
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Generic, Protocol, TypeVar

import msgspec
from msgspec import Struct

from logitline.errors import StartupError

_WAY_OUT = "delete it or choose another output file"
_STREAM = re.compile(r"-|/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")
_OTHER_FORMAT = re.compile(
    r"\.(gz|gzip|tgz|bz2|xz|lzma|lz4|zst|zstd|br|zip|7z|tar"
    r"|parquet|pq|arrow|feather|orc|avro|csv|tsv|xlsx?|np[yz]|pt|pkl|pickle|h5|hdf5|safetensors|sqlite3?|db)",
    re.IGNORECASE,
)


class _Numbered(Protocol):
    @property
    def number(self) -> int: ...


class _Versioned(Struct):
    format: int


Side = TypeVar("Side", bound=Struct)
Row = TypeVar("Row", bound=_Numbered)
Result = TypeVar("Result")


class Resumable(Generic[Side]):
    """Changes nothing on disk until `begin`. `earlier` is the side file of an output that has rows."""

    def __init__(self, path: Path, file: BinaryIO, command: str, side: type[Side], newest: int) -> None:
        self.path = path
        self._side = side_of(path)
        self._file = file
        self._kept = 0
        earlier = self._read_side(command, side, newest)
        self.earlier = earlier if os.fstat(file.fileno()).st_size else None
        if self.earlier is None and file.read(1):
            raise other_work(path, f"there is no {self._side.name}")

    def finished(
        self, rows: Iterator[Row], result_in: Callable[[bytes, Row], Result | None]
    ) -> Iterator[tuple[Row, Result]]:
        """Take from `rows` those that the file already answers. Go through all of them before `begin`.

        `result_in` gives None for a line that was not written for that row.
        """
        for line in self._file:
            if not line.endswith(b"\n"):
                break  # cut off by the interruption
            row = next(rows, None)
            if row is None:
                raise StartupError(f"{self.path} has more rows than the input: {_WAY_OUT}")
            result = result_in(line, row)
            if result is None:
                raise StartupError(f"{self.path} does not match line {row.number} of the input: {_WAY_OUT}")
            self._kept += len(line)
            yield row, result

    def refusal(self, text: str) -> StartupError:
        return StartupError(f"{self.path} {text}, or {_WAY_OUT}")

    def begin(self, side: Side) -> None:
        if self.earlier is None:
            with self._side.open("wb") as file:
                file.write(msgspec.json.encode(side) + b"\n")
                file.flush()
                os.fsync(file.fileno())
        self._file.truncate(self._kept)

    def append(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()

    def _read_side(self, command: str, side: type[Side], newest: int) -> Side | None:
        # An empty one is what an interruption inside `begin` leaves.
        if not (self._side.exists() and (data := self._side.read_bytes())):
            return None
        try:
            if msgspec.json.decode(data, type=_Versioned).format > newest:
                raise StartupError(f"{self._side} is from a newer logitline: upgrade, or {_WAY_OUT}")
            return msgspec.json.decode(data, type=side)
        except ValueError:
            raise StartupError(f"{self._side} was not written by `logitline {command}`: {_WAY_OUT}") from None


def side_of(path: Path) -> Path:
    return path.with_name(path.name + ".meta.json")


def other_work(path: Path, sign: str) -> StartupError:
    return StartupError(f"{path} holds other work ({sign}): {_WAY_OUT}")


def check_apart(path: Path, inputs: Sequence[Path]) -> None:
    """A pattern of the shell may take in an output that an earlier run began."""
    if path.exists() and any(each.exists() and each.samefile(path) for each in inputs):
        raise StartupError(f"{path} is an input too, so it holds other work: name the output apart from them")


@contextmanager
def open_resumable(path: Path, command: str, side: type[Side], newest: int) -> Iterator[Resumable[Side]]:
    """`side` is the command's side file, whose `format` may be up to `newest`. An OSError ends the run."""
    if path.exists() and not path.is_file():
        raise StartupError(f"{path} must be a regular file, so that the run can be resumed")
    # What was once begun under such a name can still be finished.
    if not (path.exists() and side_of(path).exists()):
        if _STREAM.fullmatch(str(path)):
            raise StartupError(f"the output cannot be {path}: name a file, so that the run can be resumed")
        if _OTHER_FORMAT.fullmatch(path.suffix):
            raise StartupError(f"the output is plain JSON Lines, and not {path.suffix}: name it *.jsonl")
    try:
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"another `logitline {command}` is writing {path}") from None
            file.seek(0)
            yield Resumable(path, file, command, side, newest)
    except OSError as error:
        raise StartupError(f"{error.filename or path}: {error.strerror}") from None
