"""The rows of one or several files, read as they are needed."""

import io
import lzma
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
from msgspec.structs import replace

from logitline.errors import StartupError
from logitline.tools.files import documents, tables
from logitline.tools.files.layout import Format, Layout
from logitline.tools.files.records import Record

STDIN = Path("-")

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}


@contextmanager
def open_records(
    paths: Sequence[Path], layout: Layout, lacks: Callable[[list[str]], str | None] = lambda _: None
) -> Iterator[Iterator[Record]]:
    """A missing file, or a first one that cannot be read, is refused on entry, before a model is loaded.

    `lacks` says what a table with these columns is missing, if no row of it could be used.
    """
    sizes = [_size(path) for path in paths]
    with closing(_of_all(paths, sizes, layout, lacks)) as records:
        yield chain(list(islice(records, 1)), records)


def _size(path: Path) -> int:
    """0 for a pipe."""
    if path.is_dir():
        raise StartupError(f"{path} is a folder: name the files in it, as in {path / '*.parquet'}")
    try:
        return 0 if path == STDIN else path.stat().st_size
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None


def _of_all(
    paths: Sequence[Path], sizes: list[int], layout: Layout, lacks: Callable[[list[str]], str | None]
) -> Generator[Record, None, None]:
    before, total = 0, sum(sizes)
    for path, size in zip(paths, sizes, strict=True):
        try:
            for record in _of_one(path, layout, lacks):
                is_known = size and record.done is not None
                yield replace(record, done=(before + size * (record.done or 0)) / total if is_known else None)
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
            cause = getattr(error, "strerror", None) or error
            raise StartupError(f"{path} cannot be read as {layout.format_of(path)}: {cause}") from None
        before += size


def _of_one(path: Path, layout: Layout, lacks: Callable[[list[str]], str | None]) -> Iterator[Record]:
    name, kind = "stdin" if path == STDIN else str(path), layout.format_of(path)
    with open(sys.stdin.fileno() if path == STDIN else path, "rb", closefd=path != STDIN) as raw:
        data = _unpacked(raw, path)
        if kind in (Format.JSONL, Format.JSON):
            size = os.fstat(raw.fileno()).st_size if raw.seekable() else 0
            with io.TextIOWrapper(data, encoding="utf-8", errors="surrogateescape") as text:
                for number, row in documents.read(text, name):
                    yield Record(name, number, row, done=raw.tell() / size if size else None)
            return
        with _seekable(data, is_already=data is raw and raw.seekable()) as table:
            if kind is Format.PARQUET:
                yield from tables.read_parquet(table, name, lacks)
            else:
                delimiter = layout.delimiter or ("\t" if kind is Format.TSV else ",")
                yield from tables.read_csv(table, name, delimiter, layout, lacks)


def _unpacked(raw: BinaryIO, path: Path) -> BinaryIO:
    suffix = path.suffix.lower()
    if suffix == ".xz":  # which Arrow lacks
        return lzma.LZMAFile(raw)  # type: ignore[return-value]
    return io.BufferedReader(pa.CompressedInputStream(raw, _CODECS[suffix])) if suffix in _CODECS else raw


@contextmanager
def _seekable(data: BinaryIO, *, is_already: bool) -> Iterator[str]:
    """A path that Arrow can open more than once. A copy has no name, so a kill leaves nothing behind."""
    if is_already:
        yield f"/dev/fd/{data.fileno()}"
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(data, copy)
        copy.flush()
        yield f"/dev/fd/{copy.fileno()}"
