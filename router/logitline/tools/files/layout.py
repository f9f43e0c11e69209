"""What a user can say about the form of the input. Nothing is guessed from a file's contents."""

from enum import StrEnum
from pathlib import Path

from msgspec import Struct


class Format(StrEnum):
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    TSV = "tsv"
    PARQUET = "parquet"


_SUFFIXES = {f".{each}": each for each in Format} | {".tab": Format.TSV, ".pq": Format.PARQUET}


class Layout(Struct, frozen=True, kw_only=True):
    format: Format | None = None  # by default, what each file's name says
    delimiter: str | None = None
    skip_rows: int = 0  # above a table's header
    has_quotes: bool = True  # or else a quotation mark in a table is text

    def format_of(self, path: Path) -> Format:
        named = [_SUFFIXES[suffix] for suffix in map(str.lower, path.suffixes[-2:]) if suffix in _SUFFIXES]
        is_lines = path.suffix.lower() == ".ndjson" or not named
        return self.format or (Format.JSONL if is_lines else named[-1])
