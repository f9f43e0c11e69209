"""CSV and Parquet, read by Arrow. Each row becomes a line of JSON."""

import csv as strict_csv
import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import pyarrow as pa
from pyarrow import csv, parquet

from logitline.errors import StartupError
from logitline.tools.files.layout import Layout
from logitline.tools.files.records import Record

Lacks = Callable[[list[str]], str | None]

_CSV_BLOCK = 2**22  # no row may be longer
_PARQUET_ROWS = 64


def read_csv(path: str, name: str, delimiter: str, layout: Layout, lacks: Lacks) -> Iterator[Record]:
    """Every cell stays text. Rows have the numbers that a spreadsheet shows."""
    uneven: deque[csv.InvalidRow] = deque()

    def set_aside(row: csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    with pa.OSFile(path) as file:
        size = file.size()
        _require_utf8(path, name)
        file.seek(0)  # on macOS, all who open /dev/fd/N share one position
        reader = csv.open_csv(
            file,
            csv.ReadOptions(use_threads=False, block_size=_CSV_BLOCK, skip_rows=layout.skip_rows),
            csv.ParseOptions(
                delimiter=delimiter,
                quote_char=layout.has_quotes and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(default_column_type=pa.string()),
        )
        columns = reader.schema.names
        _check_columns(name, columns, lacks, _advice_on_header(columns, delimiter))
        if layout.has_quotes:
            _require_sound_quotes(path, name, delimiter)
        number, read = layout.skip_rows + 2, 0

        def uneven_rows() -> Iterator[Record]:
            nonlocal number
            while uneven and uneven[0].number == number:
                row = uneven.popleft()
                if row.text.replace(delimiter, "").strip():
                    fault = f"the row has {row.actual_columns} cells, and the header {row.expected_columns}"
                    yield Record(name, number, row.text, fault, read / size)
                number += 1

        for batch in reader:
            for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                yield from uneven_rows()
                read += sum(len(cell.encode()) + 1 for cell in cells)
                if any(map(str.strip, cells)):
                    row = {
                        column: cell for column, cell in zip(columns, cells, strict=True) if column or cell
                    }
                    yield Record(name, number, msgspec.json.encode(row).decode(), done=min(read / size, 1))
                number += 1
        yield from uneven_rows()


def _require_utf8(path: str, name: str) -> None:
    """Before the first row, because Arrow would fail on a whole block, and name no line."""
    with open(path, "rb") as file:
        file.seek(0)
        for number, line in enumerate(file, 1):
            try:
                line.decode()
            except UnicodeDecodeError:
                raise StartupError(f"{name}:{number} is not UTF-8: save the file as CSV UTF-8") from None


def _require_sound_quotes(path: str, name: str, delimiter: str) -> None:
    """Arrow would drop the marks of `"Hi," he said`, and read all that follows an open one as one cell."""
    strict_csv.field_size_limit(_CSV_BLOCK)
    sound = 0
    with open(path, encoding="utf-8-sig", newline="") as file:
        try:
            for _ in strict_csv.reader(file, delimiter=delimiter, strict=True):
                sound += 1
        except strict_csv.Error as error:
            raise StartupError(
                f"{name}:{sound + 1} has a quotation mark that does not enclose its cell ({error}): "
                "mend it, or give --no-quotes if such marks are part of the text"
            ) from None


def _advice_on_header(columns: list[str], delimiter: str) -> str:
    for other, word in (";", "semicolons"), ("\t", "tabs"), (",", "commas"), ("|", "bars"):
        if other != delimiter and any(other in column for column in columns):
            return f" If {word} separate its cells, give --delimiter {other!r}." + _advice_on_header([], "")
    return " If a title or any other row stands above the header, give --skip-rows."


def read_parquet(path: str, name: str, lacks: Lacks) -> Iterator[Record]:
    with open_parquet(path) as file:
        _check_columns(name, file.schema_arrow.names, lacks)
        number = 0
        for batch in parquet_batches(file):
            columns = [_values(column) for column in batch.columns]
            for cells in zip(*columns, strict=True):
                number += 1
                row = msgspec.json.encode(dict(zip(batch.schema.names, cells, strict=True)), enc_hook=str)
                yield Record(name, number, row.decode(), done=number / file.metadata.num_rows)


def open_parquet(path: str) -> parquet.ParquetFile:
    """With a buffer, since Arrow would otherwise hold a whole row group."""
    return parquet.ParquetFile(pa.OSFile(path), buffer_size=2**20, pre_buffer=False)


def parquet_batches(file: parquet.ParquetFile, rows: int = _PARQUET_ROWS) -> Iterator[pa.RecordBatch]:
    yield from file.iter_batches(rows, use_threads=False)


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_temporal(column.type):  # Python's times have no nanoseconds
        column = column.cast(pa.string())
    return [_plain(value, column.type) for value in column.to_pylist()]


def _plain(value: Any, kind: pa.DataType) -> Any:
    """A struct has the fields of all rows, so its null ones are those that this row never had."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {key: _plain(each, kind[key].type) for key, each in value.items() if each is not None}
    if pa.types.is_map(kind):
        return {str(key): _plain(each, kind.item_type) for key, each in value}
    if isinstance(value, list) and value and isinstance(value[0], dict | list | str):
        return [_plain(each, kind.value_type) for each in value]
    return value


def _check_columns(name: str, columns: list[str], lacks: Lacks, advice: str = "") -> None:
    if lack := lacks(columns):
        listed = ", ".join(repr(column[:60]) for column in columns[:20])
        raise StartupError(f"{name} has the columns {listed}, but {lack}.{advice}")
    if repeated := [column for at, column in enumerate(columns) if column and column in columns[:at]]:
        raise StartupError(f"{name} has two columns that are named {repeated[0]!r}: rename one")
