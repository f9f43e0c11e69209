"""TRL's rows, columns, turns, windows, the summary and Parquet, on the fake engine."""

import json
import math
import subprocess
from functools import partial

import pyarrow as pa
import pytest
from pyarrow import parquet

from logitline.core.tokenizer import load_tokenizer
from logitline.tools.score.long_text import tokenize_long
from logitline_protocol.fake import FINGERPRINT, FakeModel
from tests.support.agent import ASK, TOOLS, write_agent_model
from tests.support.scoring import CHAT, CLEAN, lines_of
from tests.support.server import LOGITLINE, fake_engines, to_toml
from tests.support.tokenizers import sentencepiece_tokenizer

SAID = [{"role": "assistant", "content": "No."}]


def texts(results):
    return ["".join(result["tokens"]) for result in results]


def oracle(ids, at, begin=0):
    return FakeModel().scores(ids[begin:at], ids[at]).logprob


def test_a_completion_ends_as_trl_ends_it(job):
    job.fresh(
        lines_of(
            {"prompt": "The sky is", "completion": " blue", "label": True},
            {"prompt": "The sky is", "completion": " blue<|im_end|>"},
            {"prompt": CHAT[:1], "completion": CHAT[1:]},
            {"messages": CHAT},
            {"prompt": "a", "completion": SAID},
        )
    )
    plain, ended, conversational, chat, mixed = job.results()
    assert plain == ended and (plain["start"], plain["tokens"]) == (3, [" blue", "<|im_end|>"])
    assert conversational == chat
    assert "all text, or all messages" in mixed["error"]


def test_both_sides_of_a_preference_are_scored_with_or_without_a_prompt(job):
    whole = {"chosen": CHAT, "rejected": CHAT[:1] + SAID}
    output = job.fresh(
        lines_of(
            {"prompt": "The sky is", "chosen": " blue", "rejected": " green"},
            {"chosen": "The sky is blue", "rejected": "The sky is green"},
            {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": SAID},
            whole,
            whole | {"prompt": "Say hello."},
            {"prompt": "The sky is bl", "chosen": "ue", "rejected": " green"},
        )
    )
    plain, implicit, *chats, joined = job.results()
    assert plain == implicit and texts(plain.values()) == [" blue<|im_end|>", " green<|im_end|>"]
    assert chats == [chats[0]] * 3 and texts(chats[0].values()) == [
        "Hello there<|im_end|>\n",
        "No.<|im_end|>\n",
    ]
    assert texts(joined.values()) == [" blue<|im_end|>", " bl green<|im_end|>"]
    job.target.write_bytes(output[:-9])
    assert job.run() == 0 and job.target.read_bytes() == output


def test_ids_are_scored_where_their_masks_say(job):
    ids = [5, 6, 7, 8, 9, 10]
    job.fresh(
        lines_of(
            {"input_ids": ids},
            {"input_ids": ids, "labels": [-100, -100, 7, -100, 9, 10]},
            {"input_ids": ids, "completion_mask": [0, 0, 1, 1, 1, 1], "assistant_masks": [1, 1, 1, 0, 1, 1]},
            {"input_ids": [0, *ids, 0], "attention_mask": [0, 1, 1, 1, 1, 1, 1, 0]},
            {"input_ids": ids, "labels": [*ids[1:], -100]},
            {"input_ids": ids, "completion_mask": [1]},
            {"input_ids": [5, 99999]},
        )
    )
    whole, labelled, masked, padded, *bad = job.results()
    assert whole == padded and whole["token_logprobs"] == [oracle(ids, at) for at in range(1, 6)]
    assert labelled == masked and masked["token_logprobs"] == [oracle(ids, at) for at in (2, 4, 5)]
    assert [(span["start"], span["count"]) for span in masked["spans"]] == [(2, 1), (4, 2)]
    assert masked["spans"][1]["sum"] == oracle(ids, 4) + oracle(ids, 5)
    for cause, result in zip(["`labels`", "1 entries for 6", "outside the vocabulary"], bad, strict=True):
        assert cause in result["error"]


def test_columns_are_mapped_and_choose_among_a_rows_forms(job):
    row = {"question": "2 + 2 =", "answer": " 4", "text": "some other"}
    mapping = "--column", "prompt=question", "--column", "continuation=answer"
    output = job.fresh(lines_of(row, {"question": "a", "text": "b c"}), *mapping)
    assert output.startswith(json.dumps(row)[:-1].encode()) and texts(job.results()[:1]) == [" 4"]
    assert "in.jsonl:2: there is no `answer`" in job.err
    job.assert_refused("--column continuation=answer --column prompt=question")
    job.assert_refused("FIELD=NAME", "--column", "question=prompt")

    both = lines_of({"messages": CHAT, "chosen": CHAT, "rejected": CHAT[:1] + SAID})
    job.fresh(both)
    assert "tokens" in job.results()[0] and "give --column rejected=rejected" in job.err
    job.fresh(both, "--column", "rejected=rejected")
    assert list(job.results()[0]) == ["chosen", "rejected"]


def test_a_tables_cells_hold_any_form(job, tmp_path):
    job.fresh(
        lines_of({"text": "007"}, {"input_ids": [5, 6]}, {"messages": CHAT, "continue_final_message": True})
    )
    expected, job.source = job.results(), tmp_path / "in.csv"
    chat = json.dumps(CHAT).replace('"', '""')
    table = f'text;input_ids;messages;continue_final_message\n007;;;\n;[5, 6];;\n;;"{chat}";TRUE\n'.encode()
    job.fresh(table, "--delimiter", ";")
    assert job.code == 0 and job.results() == expected
    job.assert_refused("semicolons")
    job.source.write_text("id, Text\n1, a b\n")
    job.assert_refused("--column 'text= Text'")


def test_shards_and_standard_input_give_the_bytes_of_one_file(job, logitline, tmp_path):
    whole, lines = job.fresh(), CLEAN.splitlines(keepends=True)
    job.source.write_bytes(b"".join(lines[:2]))
    job.target.write_bytes(whole[:-9])
    command = [*LOGITLINE, "score", job.source, "-", job.target, "--url", job.url]
    run = subprocess.run(command, input=b"".join(lines[2:]), capture_output=True)
    assert run.returncode == 1 and b"stdin:1: " in run.stderr
    assert job.target.read_bytes() == whole


def test_every_turn_of_a_transcript_with_tools_is_scored_as_if_it_were_the_last(job, tmp_path):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Rome"}}}
    messages = [
        *ASK,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "9", "tool_calls": None},
        *SAID,
    ]
    config = tmp_path / "agent.toml"
    config.write_text(
        to_toml({"model": write_agent_model(tmp_path), "replicas": [fake_engines("--vocab", 49_200)]})
    )
    rows = [{"messages": messages, "tools": json.dumps(TOOLS)}, {"messages": messages[:-2], "tools": TOOLS}]
    last = {"prompt": messages[:-1], "completion": SAID}
    job.url = None
    job.fresh(
        lines_of(*rows, last | {"tools": TOOLS}, last, {"messages": ASK}),
        "--config",
        config,
        "--turns",
        "all",
    )
    every, first, second, without_tools, unanswered = job.results()
    assert '"city": "Rome"' in texts([first])[0] and second["start"] > without_tools["start"]
    assert every["token_logprobs"] == first["token_logprobs"] + second["token_logprobs"]
    assert every["spans"] == [
        {"start": turn["start"], "count": len(turn["tokens"]), "sum": turn["sum"], "message": at}
        for turn, at in [(first, len(ASK)), (second, len(ASK) + 2)]
    ]
    assert "no turn of the assistant" in unanswered["error"]


@pytest.mark.parametrize(("flags", "size", "stride"), [((), 512, 200), (("--window", 300), 300, 300)])
def test_a_long_row_is_scored_in_windows(job, flags, size, stride):
    ids, flags = list(range(100, 1000)), ("--stride", stride, *flags)
    output = job.fresh(lines_of({"input_ids": ids}, {"text": "a b"}), *flags)
    # Each token belongs to the first window that holds it.
    begins = {at: max(math.ceil((at + 1 - size) / stride), 0) * stride for at in range(len(ids))}
    expected = [oracle(ids, at, begin) for at, begin in begins.items() if at > begin]
    assert job.results()[0]["token_logprobs"] == expected and len(expected) == (
        897 if size == stride else 899
    )
    job.target.write_bytes(output[:-9])
    assert job.run(*flags) == 0 and job.target.read_bytes() == output


def test_windows_that_cannot_work_are_refused(job):
    job.fresh(lines_of({"input_ids": [5] * 513}), "--top-k", 500)
    assert "has 513 tokens. --stride" in job.results()[0]["error"]
    job.target.write_bytes(b"")
    job.assert_refused("would skip tokens", "--stride", 513)
    job.assert_refused("longer than the model's context", "--stride", 1, "--window", 513)
    job.assert_refused("needs --stride", "--window", 8)


def test_a_row_with_many_alternatives_is_the_same_in_several_requests(job, monkeypatch):
    whole = job.fresh(CLEAN, "--top-k", 2)
    monkeypatch.setattr("logitline.tools.score.scorer._VALUES_AT_ONCE", 12)
    assert job.fresh(CLEAN, "--top-k", 2) == whole


async def test_a_text_has_the_same_ids_in_pieces(monkeypatch):
    smol, pieces = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), sentencepiece_tokenizer()
    monkeypatch.setattr("logitline.tools.score.long_text._PIECE", 401)

    async def tokenize(encode, prompt, add_special_tokens=True):
        assert len(prompt) < 802
        return encode(prompt, add_special_tokens)

    for encode in smol.encode, lambda text, special: pieces.encode(text, add_special_tokens=special).ids:
        for text in "Hello  world's 1234 words.\n\n = Title =\n" * 60, "日本語の文章です。🙂" * 200:
            assert await tokenize_long(partial(tokenize, encode), text, {}) == encode(text, True)


def test_the_summary_covers_all_rows_also_after_a_resume(job, logitline):
    output = job.fresh(lines_of({"text": "a é 🙂"}, {}, {"prompt": "a", "completion": " bc"}))
    logprobs = [value for result in job.results() for value in result.get("token_logprobs", [])]
    size, last_line = len(" é 🙂 bc".encode()), job.err.splitlines()[-1]
    job.target.write_bytes(output[:-9])
    code, out, err = logitline("score", job.source, job.target, "--url", job.url, "--json")
    assert json.loads(out) == {
        "rows": 3,
        "bad_rows": 1,
        "tokens": len(logprobs),
        "bytes": size,
        "sum": pytest.approx(sum(logprobs)),
        "perplexity": pytest.approx(math.exp(-sum(logprobs) / len(logprobs))),
        "bits_per_byte": pytest.approx(-sum(logprobs) / math.log(2) / size),
    }
    assert code == 1 and err.splitlines()[-1] == last_line and "bits per byte" in last_line


def test_an_output_of_format_2_keeps_trls_rows_bad(job):
    options = '{"field":"logprobs","top_k":0,"temperature":1.0}'
    job.side.write_text(f'{{"format":2,"fingerprint":"{FINGERPRINT}","options":{options}}}\n')
    job.source.write_bytes(b'{"input_ids": [5, 6]}\n' * 2)
    error = b"a row needs `text`, `prompt` with `continuation`, or `messages`"
    line = b'{"input_ids": [5, 6],"logprobs":{"error":"%b"}}\n' % error
    job.target.write_bytes(line)
    job.assert_refused("--turns last", "--turns", "all")
    assert job.run() == 1 and job.target.read_bytes() == line * 2 and "older logitline" in job.err


def test_parquet_holds_the_rows_and_resumes_to_the_same_bytes(job, tmp_path, monkeypatch):
    monkeypatch.setattr("logitline.tools.files.parquet_output._ROWS", 1)
    rows = [
        {"text": "a b", "id": "007", "weight": 1, "mixed": 1, "long": 2**60 + 1, "empty": {}},
        {"text": "c d", "id": "2024-02-01", "weight": 0.5, "mixed": "one", "long": 0.5},
        {"text": "x"},
    ]
    job.fresh(lines_of(*rows))
    results, job.target, lines = job.results(), tmp_path / "out.parquet", tmp_path / "out.parquet.jsonl"
    assert job.run() == 1
    whole, table = job.target.read_bytes(), parquet.read_table(job.target)
    found = table.to_pydict()
    assert [{k: v for k, v in each.items() if v is not None} for each in found.pop("logprobs")] == results
    assert found == {
        "text": ["a b", "c d", "x"],
        "id": ["007", "2024-02-01", None],
        "weight": [1.0, 0.5, None],
        "mixed": ["1", '"one"', None],
        "long": [str(2**60 + 1), "0.5", None],
        "empty": ["{}", None, None],
    }
    assert json.loads(table.schema.metadata[b"logitline"])["fingerprint"] == FINGERPRINT
    job.target.unlink()
    lines.write_bytes(lines.read_bytes()[:200])
    assert job.run() == 1 and job.target.read_bytes() == whole
    lines.with_name(lines.name + ".meta.json").unlink()
    job.assert_refused("other work")


def test_parquet_keeps_the_types_of_a_parquet_input(job, logitline, tmp_path):
    table = pa.table({"text": ["a b", "c d"], "n": pa.array([1, None], pa.int8()), "image": [b"\xff", b""]})
    parquet.write_table(table, shard := tmp_path / "in.parquet")
    assert logitline("score", shard, shard, tmp_path / "out.parquet", "--url", job.url)[0] == 0
    found = parquet.read_table(tmp_path / "out.parquet")
    assert found.drop_columns("logprobs").equals(pa.concat_tables([table, table]))
    assert texts(found["logprobs"].to_pylist()) == [" b", " d"] * 2
