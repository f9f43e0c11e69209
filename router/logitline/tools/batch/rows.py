"""A line of the input, and the line of output that it gets."""

import hashlib
import json
import sqlite3
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from logitline.tools.batch.routes import ROUTES, pinned
from logitline.tools.files.records import BadRow, Record


class Options(Struct, frozen=True, kw_only=True):
    seed: int = 0
    ignore_model: bool = False


class Request(Struct, forbid_unknown_fields=True):
    custom_id: Annotated[str, Meta(min_length=1)]
    url: str
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


class Response(Struct):
    status_code: int
    request_id: str
    body: Any


class Error(Struct):
    """Of a row that has no response."""

    code: str
    message: str
    line: int


class Result(Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: Error | None

    @property
    def problem(self) -> str | None:
        if self.response and self.response.status_code != 200:
            return str(self.response.body["error"]["message"])
        return self.error.message if self.error else None

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


class Row(Struct):
    record: Record
    name: str  # a digest of all that it says, by which a resumed run knows it again
    custom_id: str | None
    task: Request | Error

    @property
    def number(self) -> int:
        return self.record.number

    def answered(self, status: int, body: Any) -> Result:
        return Result(f"batch_req_{self.name}", self.custom_id, Response(status, self.name, body), None)

    def failed(self, error: Error) -> Result:
        return Result(f"batch_req_{self.name}", self.custom_id, None, error)


def read_rows(records: Iterator[Record], options: Options) -> Generator[Row, None, None]:
    # A database without a name is a temporary file, so that the ids of a large input take no memory.
    with closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")
        for record in records:
            row = _row(record, options)
            if isinstance(row.task, Request):
                added = seen.execute("INSERT OR IGNORE INTO ids VALUES (?)", [row.custom_id]).rowcount
                if not added:
                    text = "an earlier row has the same `custom_id`"
                    row.task = Error("duplicate_custom_id", text, record.number)
            yield row


def result_in(line: bytes, row: Row) -> Result | None:
    """None if that line of output was not written for this row."""
    try:
        result = msgspec.json.decode(line, type=Result)
    except ValueError:
        return None
    return result if result.id == f"batch_req_{row.name}" else None


def seed_of(seed: int, custom_id: str) -> int:
    """53 bits, as the server's own seeds have."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{custom_id}".encode()).digest()[:8]) >> 11


def _row(record: Record, options: Options) -> Row:
    try:
        fields = record.value()
        name = _digest(options.seed, _as_json(fields))
    except BadRow as error:
        name = _digest(options.seed, record.text.encode(errors="surrogatepass"))
        return Row(record, name, None, Error("invalid_json_line", str(error), record.number))
    try:
        request = _request(fields)
    except BadRow as error:
        custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
        fault = Error("invalid_request", str(error), record.number)
        return Row(record, name, custom_id if isinstance(custom_id, str) else None, fault)
    if options.ignore_model:
        request.body.pop("model", None)
    request.body = pinned(request.url, request.body, seed_of(options.seed, request.custom_id), name)
    return Row(record, name, request.custom_id, request)


def _request(fields: Any) -> Request:
    try:
        request = msgspec.convert(fields, Request)
    except msgspec.ValidationError as error:
        raise BadRow(f"a row has `custom_id`, `method`, `url` and `body`: {error!s:.200}") from None
    if request.url not in ROUTES:
        raise BadRow(f"`url` is {request.url!r:.100}, and not one of {', '.join(ROUTES)}")
    if request.body.get("stream"):
        raise BadRow("`stream`: a batch has no streams")
    return request


def _as_json(fields: Any) -> bytes:
    """The same for any spacing and order of keys. It refuses NaN, which would be sent as null: as absent."""
    try:
        return json.dumps(fields, allow_nan=False, ensure_ascii=False, sort_keys=True).encode()
    except (ValueError, RecursionError):
        raise BadRow("numbers must be finite, text must be valid Unicode, and nesting not too deep") from None


def _digest(seed: int, row: bytes) -> str:
    return hashlib.sha256(b"%d:%b" % (seed, row)).hexdigest()[:32]
