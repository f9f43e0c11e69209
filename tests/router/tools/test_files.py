import asyncio
import datetime
import json
import lzma
import random

import pyarrow as pa
import pytest
from pyarrow import parquet

from logitline.errors import StartupError
from logitline.tools.files.layout import Format, Layout
from logitline.tools.files.ordered import run_in_order
from logitline.tools.files.source import open_records

ROWS = [{"id": "007", "text": 'a, "b"; é'}, {"id": "1e3", "text": " two\nlines "}, {"id": "NA", "text": ""}]
CSV = 'id,text\n007,"a, ""b""; é"\n1e3," two\nlines "\nNA,\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def needs_text(columns):
    return None if "text" in columns else "a row needs `text`"


def records(*paths, **layout):
    with open_records(paths, Layout(**layout), needs_text) as found:
        return list(found)


def saved(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def parquet_bytes(table):
    sink = pa.BufferOutputStream()
    parquet.write_table(table, sink)
    return sink.getvalue().to_pybytes()


FILES = {
    "jsonl": JSONL.encode(),
    "json": json.dumps(ROWS, indent=2).encode(),
    "csv": CSV.encode(),
    "tsv": 'id\ttext\n007\ta, "b"; é\n1e3\t" two\nlines "\nNA\t\n'.encode(),
    "parquet": parquet_bytes(pa.Table.from_pylist(ROWS)),
}
PACKERS = {
    "": bytes,
    ".xz": lzma.compress,
    **{
        suffix: lambda data, codec=codec: packed(data, codec)
        for suffix, codec in {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}.items()
    },
}


def packed(data, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write(data)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("kind", FILES)
def test_every_format_gives_the_same_rows_under_every_compression(tmp_path, kind):
    for suffix, pack in PACKERS.items():
        found = records(saved(tmp_path / f"in[1].{kind}{suffix}", pack(FILES[kind])))
        assert [record.value() for record in found] == ROWS
    named = records(saved(tmp_path / "in", FILES[kind]), format=Format(kind))
    assert [record.value() for record in named] == ROWS


def test_shards_follow_each_other_and_name_their_own_rows(tmp_path):
    found = records(*(saved(tmp_path / f"in.{kind}", FILES[kind]) for kind in ("jsonl", "csv", "parquet")))
    assert [record.value() for record in found] == ROWS * 3
    assert [record.number for record in found] == [1, 2, 3, 2, 3, 4, 1, 2, 3]
    assert found[3].place == f"{tmp_path}/in.csv:2"
    shares = [record.done for record in found]
    assert shares == sorted(shares) and shares[0] < shares[3] < shares[-1] == 1


@pytest.mark.parametrize(
    ("text", "layout", "cause"),
    [
        ("\ufeff" + CSV.replace('"\n', '"\r\n') + ",\n\n", {}, None),
        ('id;text\n007;"a, ""b""; é"\n1e3;" two\nlines "\nNA;\n', {"delimiter": ";"}, "semicolons"),
        ("Tickets\n\n" + CSV, {"skip_rows": 2}, "title"),
        ("Tickets,\n" + CSV, {"skip_rows": 1}, "title"),
    ],
)
def test_a_spreadsheets_export_gives_the_clean_rows_or_names_the_cause(tmp_path, text, layout, cause):
    path = saved(tmp_path / "in.csv", text)
    assert [record.text for record in records(path, **layout)] == [
        record.text for record in records(saved(tmp_path / "clean.csv", CSV))
    ]
    if cause:
        with pytest.raises(StartupError, match=cause):
            records(path)


def test_quotation_marks_can_be_text(tmp_path):
    [record] = records(saved(tmp_path / "in.tsv", 'text\n"Hi," he said\n'), has_quotes=False)
    assert record.value() == {"text": '"Hi," he said'}


def test_an_uneven_row_of_a_table_keeps_its_place_and_number(tmp_path):
    found = records(saved(tmp_path / "in.csv", 'id,text\n0\n1,"a\nb"\n\n2,b,c\n3,d\n4\n'))
    assert [(record.number, bool(record.fault)) for record in found] == [
        (2, True),
        (3, False),
        (5, True),
        (6, False),
        (7, True),
    ]
    assert (found[2].text, found[2].fault) == ("2,b,c", "the row has 3 cells, and the header 2")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("in.csv", CSV.encode("cp1252"), "in.csv:2 is not UTF-8"),
        ("in.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("in.csv", "text,text\na,b\n", "two columns"),
        ("in.csv", 'text\n"a\nb"\n"open\nc\n', "in.csv:3 has a quotation mark"),
        ("in.tsv", 'text\n"Hi," he said\n', "--no-quotes"),
        ("in.parquet", CSV, "cannot be read as parquet"),
        ("in.jsonl.gz", packed(JSONL.encode() * 99, "gzip")[:-30], "Truncated"),
        ("in.jsonl.xz", lzma.compress(JSONL.encode())[:-30], "ended before"),
        ("in.json", '[{"text": "a"}, {"text": ', "breaks at row 2"),
        ("in.json", '[{"text": "a"} {"text": "b"}]', "breaks at row 1"),
        ("in.json", '[{"text": "a"}]\n[{"text": "b"}]', "more follows"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, data, cause):
    with pytest.raises(StartupError, match=cause):
        records(saved(tmp_path / name, data))


def test_an_array_is_read_across_any_cut_and_keeps_its_digits(tmp_path, monkeypatch):
    rows = ['{"n": 1.10, "text": "a ] , \\" b"}', "12345", '{"gap": NaN}']
    path = saved(tmp_path / "in.json", "\ufeff\r\n[ " + " ,\r\n ".join(rows) + "\n]\n")
    for chunk in range(3, 40):
        monkeypatch.setattr("logitline.tools.files.documents._CHUNK", chunk)
        assert [record.text for record in records(path)] == rows


def test_parquets_own_types_become_json_without_the_fields_that_a_row_never_had(tmp_path):
    table = pa.table(
        {
            "text": [[{"role": "user", "name": None}, {"role": "tool", "name": "f"}]],
            "tools": pa.ListArray.from_arrays([0, 1], pa.array(['{"a": null}'], pa.json_())),
            "when": pa.array([1], pa.timestamp("ns")),
            "day": [datetime.date(2024, 2, 1)],
            "image": [b"\xff"],
        }
    )
    [record] = records(saved(tmp_path / "in.parquet", parquet_bytes(table)))
    assert record.value() == {
        "text": [{"role": "user"}, {"role": "tool", "name": "f"}],
        "tools": [{"a": None}],
        "when": "1970-01-01 00:00:00.000000001",
        "day": "2024-02-01",
        "image": "/w==",
    }


async def test_rows_finish_in_order_within_their_bounds_and_a_suspect_runs_alone():
    turns, open_rows, finished, most = random.Random(1), set(), [], {"open": 0, "held": 0}

    async def work(row):
        open_rows.add(row)
        most["open"], most["held"] = max(most["open"], len(open_rows)), max(most["held"], row - len(finished))
        for _ in range(200 if row % 50 == 0 else turns.randrange(4)):
            await asyncio.sleep(0)
        open_rows.remove(row)
        return None if row % 17 == 3 else -row

    async def alone(row):
        await asyncio.sleep(0)
        assert not open_rows
        return -row

    def rows():
        yield from range(200)
        raise StartupError("cut off")

    with pytest.raises(StartupError, match="cut off"):
        await run_in_order(
            rows(), work, lambda *pair: finished.append(pair), alone=alone, concurrency=4, window=12
        )
    assert finished == [(row, -row) for row in range(200)]
    assert most == {"open": 4, "held": 11}
