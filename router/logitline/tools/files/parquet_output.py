"""A finished output as Parquet, made a few rows at a time."""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from logitline.tools.files.layout import Format, Layout
from logitline.tools.files.output import other_work, side_of
from logitline.tools.files.tables import open_parquet, parquet_batches

_ROWS = 64
_GROUP_BYTES = 2**25
_UNFIT = (pa.ArrowException, OverflowError, UnicodeEncodeError)

Rows = list[dict[str, Any]]


class _Unfit(Exception):
    """The values of this column have no type in common."""


def lines_for(target: Path) -> Path:
    """Where the rows are written. Parquet cannot grow row by row, so it is made from lines at the end."""
    # An older release wrote lines under any name.
    if target.suffix.lower() != ".parquet" or (target.exists() and side_of(target).exists()):
        return target
    lines = target.with_name(target.name + ".jsonl")
    if target.exists() and not side_of(lines).exists():
        raise other_work(target, f"there is no {side_of(lines).name}")
    return lines


def write_parquet(lines: Path, target: Path, field: str, sources: Sequence[Path], layout: Layout) -> None:
    """Parquet sources keep their own columns. Others get the type that fits all rows, or else are JSON."""
    kept = _common_schema(sources, layout)
    types = _types(lines, only=field if kept else None) or {field: pa.null()}
    partial = target.with_name(target.name + ".partial")
    while True:
        fields = [*(kept or ()), *(pa.field(name, kind) for name, kind in types.items())]
        schema = pa.schema(fields, {"logitline": side_of(lines).read_bytes()})
        try:
            _write(partial, schema, _batches(lines, sources if kept else (), types, schema))
            break
        except _Unfit as unfit:  # such as a whole number that is too long for the floats beside it
            types[unfit.args[0]] = pa.json_()
    os.replace(partial, target)


def _common_schema(sources: Sequence[Path], layout: Layout) -> pa.Schema | None:
    """None unless the sources can be read again, as they are."""
    if not all(layout.format_of(path) is Format.PARQUET and path.is_file() for path in sources):
        return None
    try:
        first, *others = (parquet.read_schema(pa.OSFile(str(path))) for path in sources)
    except pa.ArrowInvalid:  # packed
        return None
    return first if all(first.equals(other) for other in others) else None


def _types(lines: Path, only: str | None) -> dict[str, pa.DataType]:
    types: dict[str, pa.DataType] = {}
    with lines.open("rb") as file:
        while rows := _read(file, _ROWS):
            for name in [only] if only else dict.fromkeys(name for row in rows for name in row):
                types[name] = _widened(types.get(name, pa.null()), [row.get(name) for row in rows])
    return {name: kind if _can_be_stored(kind) else pa.json_() for name, kind in types.items()}


def _widened(kind: pa.DataType, values: list[Any]) -> pa.DataType:
    try:
        schemas = [pa.schema({"": each}) for each in (kind, pa.array(values).type)]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except _UNFIT:
        return pa.json_()


def _can_be_stored(kind: pa.DataType) -> bool:
    """Parquet has no struct without fields."""
    inner = [kind.field(at).type for at in range(kind.num_fields)]
    return all(map(_can_be_stored, inner)) if inner else not pa.types.is_struct(kind)


def _batches(
    lines: Path, sources: Sequence[Path], types: dict[str, pa.DataType], schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    def batch(kept: list[pa.Array], rows: Rows) -> pa.RecordBatch:
        return pa.record_batch([*kept, *(_column(rows, *each) for each in types.items())], schema)

    with lines.open("rb") as file:
        for path in sources:
            with open_parquet(str(path)) as source:
                for kept in parquet_batches(source):
                    yield batch(kept.columns, _read(file, len(kept)))
        while rows := _read(file, _ROWS):
            yield batch([], rows)


def _column(rows: Rows, name: str, kind: pa.DataType) -> pa.Array:
    values = [row.get(name) for row in rows]
    if isinstance(kind, pa.JsonType):
        return pa.array([None if value is None else json.dumps(value) for value in values], kind)
    try:
        return pa.array(values, kind)
    except _UNFIT:
        raise _Unfit(name) from None


def _write(path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    with path.open("wb") as file:
        with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
            group, size = [], 0
            for batch in batches:
                group.append(batch)
                if (size := size + batch.nbytes) >= _GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group, size = [], 0
            if group:
                writer.write_table(pa.Table.from_batches(group))
        file.flush()
        os.fsync(file.fileno())


def _read(file: Iterator[bytes], count: int) -> Rows:
    return [json.loads(line) for line in islice(file, count)]
