import asyncio
import fcntl
import json
import math
import os
import subprocess

import pytest
from aiohttp import web

from logitline.tools.score.rows import perplexity
from logitline_protocol.fake import FINGERPRINT, FakeModel
from tests.support.mock_server import mock_server
from tests.support.scoring import CHAT, CLEAN, ROWS, lines_of, relay
from tests.support.server import LOGITLINE, fake_engines, serve, to_toml, wait_for
from tests.support.training import Oracle, write_adapter


def test_a_text_has_the_models_logprobs_and_keeps_its_fields(job, tools_server):
    first = json.loads(job.fresh(CLEAN, "--top-k", 3, "--temperature", 2).splitlines()[0])
    result = first.pop("logprobs")
    ids = tools_server.call("/tokenize", {"prompt": ROWS[0]["text"]})[1]["tokens"]
    oracle = [FakeModel().scores(ids[:at], ids[at], 3, temperature=2) for at in range(1, len(ids))]
    values = [scores.logprob for scores in oracle]
    assert first == ROWS[0]
    assert result == {
        "start": 1,
        "token_ids": ids[1:],
        "tokens": [" capital", " of", " France", " is", " Paris", "."],
        "token_logprobs": values,
        "sum": pytest.approx(sum(values)),
        "perplexity": pytest.approx(math.exp(-sum(values) / 6)),
        "top_ids": [scores.top_ids for scores in oracle],
        "top_logprobs": [scores.top_logprobs for scores in oracle],
    }


def test_only_a_continuation_or_the_assistants_last_turn_is_scored(job):
    job.fresh()
    text, continued, _, answered, unanswered = job.results()
    assert (continued["start"], continued["tokens"]) == (5, [" Paris", ",", " of", " course"])
    assert continued["token_logprobs"][0] == text["token_logprobs"][4]
    assert answered["tokens"] == ["Hello", " there", "<|im_end|>", "\n"]
    assert unanswered["start"] == 1 and "".join(unanswered["tokens"]).endswith("Say hello.<|im_end|>\n")
    assert "top_ids" not in text


def test_other_fields_are_kept_to_the_digit(job):
    row = b'{"n": 1.10, "big": 123456789012345678901234567890, "gap": NaN, "s": "\\ud800", "text": "a b"'
    assert job.fresh(row + b"}").startswith(row + b',"logprobs":{"start":1,')
    assert job.code == 0


def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(job):
    lines = [*CLEAN.splitlines(), b"not json"]
    clean = job.fresh(b"\n".join(lines) + b"\n")
    assert job.fresh(b"\xef\xbb\xbf" + b"\r\n \r\n".join(lines)) == clean
    assert "in.jsonl:5: " in job.err and "in.jsonl:11: " in job.err


def test_each_bad_row_is_reported_by_line_and_the_rest_go_on(job):
    bad = {
        b'{"text": "cut': "not JSON",
        b"[1]": "not a JSON object",
        b"[" * 100_000: "nesting",
        b'{"text": "caf\xe9"}': "not UTF-8",
        b'{"text": "a \\ud800"}': "surrogate",
        b"{}": "needs `text`",
        b'{"prompt": "a"}': "needs `text`",
        b'{"text": "a b", "messages": []}': "only one",
        b'{"text": 5}': "$.text",
        b'{"text": ""}': "fewer than two",
        b'{"text": "a b", "logprobs": 1}': "--field",
        b'{"prompt": "a b", "continuation": ""}': "no tokens",
        b'{"prompt": "", "continuation": "a b"}': "no token of its own",
        b'{"messages": [{"role": "bard"}]}': "role",
        b'{"text": "%b"}' % (b" a" * 513): "maximum context length is 512",
    }
    whole = job.fresh(b"\n".join([*bad, b'{"text": "a b"}']))
    *failures, good = job.results()
    assert job.code == 1 and good["tokens"] == [" b"]
    for number, (cause, failure) in enumerate(zip(bad.values(), failures, strict=True), 1):
        assert cause in failure["error"]
        assert f"in.jsonl:{number}: {failure['error']}" in job.err
    assert job.run() == 1 and f"{len(bad)} bad" in job.err
    assert job.target.read_bytes() == whole


def test_a_file_cut_anywhere_resumes_to_the_same_bytes(job):
    whole = job.fresh()
    end_of_first = whole.index(b"\n")
    for size in (0, 9, end_of_first, end_of_first + 1, len(whole) // 2, len(whole) - 1, len(whole)):
        job.target.write_bytes(whole[:size])
        assert job.run() == 1
        assert job.target.read_bytes() == whole


def test_a_killed_run_resumes_to_the_same_bytes_in_input_order(job):
    rows = [json.dumps({"id": n, "text": f"row {n}" + " and" * (n * 37 % 40)}) for n in range(300)]
    whole = job.fresh("\n".join(rows).encode())
    assert [json.loads(line)["id"] for line in whole.splitlines()] == list(range(300))
    job.target.write_bytes(b"")
    # Its input is a pipe that stays open, so it cannot finish, and must write before the input ends.
    command = [*LOGITLINE, "score", "/dev/stdin", job.target, "--url", job.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write("\n".join(rows[:200]).encode())
        process.stdin.flush()
        try:
            wait_for(lambda: job.target.read_bytes().count(b"\n") > 50)
        finally:
            process.kill()
    assert job.run() == 0 and "resuming after" in job.err
    assert job.target.read_bytes() == whole


def test_files_of_format_1_can_be_resumed(job):
    options = '{"field":"logprobs","top_k":0,"temperature":1.0}'
    side = f'{{"format":1,"fingerprint":"{FINGERPRINT}","options":{options}}}\n'
    stored = (
        b'{"logprobs":{"row":"oops","error":"any wording"}}\n'
        b'{"text": "a b","logprobs":{"start":1,"token_ids":[278],"tokens":[" b"],"token_logprobs":[-1.0],'
        b'"sum":-1.0,"perplexity":2.718281828459045}}\n'
    )
    job.source.write_bytes(b'oops\n{"text": "a b"}\n{"text": "c d"}\n')
    job.side.write_text(side)
    job.target.write_bytes(stored)
    assert job.run() == 1
    assert job.target.read_bytes().startswith(stored)
    assert job.results()[2]["tokens"] == [" d"]
    assert job.side.read_text() == side


def test_other_work_is_never_overwritten(job):
    job.target.write_bytes(job.fresh()[:-20])
    side = job.side.read_text()
    job.assert_refused("--top-k 0", "--top-k", 2)
    with job.target.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        job.assert_refused("is writing")
    for data, cause in [
        (CLEAN.replace(b"course", b"coarse"), "line 2"),
        (CLEAN.splitlines()[0], "more rows"),
    ]:
        job.source.write_bytes(data)
        job.assert_refused(cause)
    job.source.write_bytes(CLEAN)
    for text, cause in [
        (side.replace(FINGERPRINT, "0ther"), "fingerprint 0ther"),
        ('{"format": 4}', "newer"),
        ("my notes", "not written by"),
    ]:
        job.side.write_text(text)
        job.assert_refused(cause)
    job.side.unlink()
    job.assert_refused("other work")
    job.target = job.source
    job.assert_refused("other work")


def test_what_dooms_every_row_stops_the_run_at_once(job):
    job.target.touch()
    job.assert_refused("max_top", "--top-k", 5000)
    job.source.write_bytes(CLEAN.decode().encode("utf-16"))
    job.assert_refused("UTF-16")
    job.source.write_text("[oops")
    job.assert_refused("JSON array")
    job.source.unlink()
    job.assert_refused("No such file")


def test_a_busy_server_or_an_abort_changes_no_byte(job, tools_server):
    whole, tried = job.fresh(), []

    def meddle(body, reply):
        tried.append(body["input_ids"])
        if tried.count(body["input_ids"]) == 1:
            return web.json_response({"error": {"message": "busy"}}, status=429)
        if tried.count(body["input_ids"]) == 2:
            reply["meta_info"]["input_token_logprobs"][-1][0] = None

    with relay(tools_server, meddle) as job.url:
        assert job.fresh() == whole
    assert job.err.count("retrying") == 1


@pytest.mark.parametrize("trouble", ["fingerprint changed", "stopped at line 2"])
def test_a_run_that_cannot_go_on_keeps_its_rows_and_resumes(job, tools_server, trouble):
    whole = job.fresh()

    def meddle(body, reply):
        if body["logprob_start_len"] > 0 and "line" in trouble:
            return web.Response(status=503)
        if body["logprob_start_len"] > 0:
            reply["meta_info"]["system_fingerprint"] = "0ther"

    with relay(tools_server, meddle) as job.url:
        assert job.fresh(CLEAN, "--retry-seconds", 0.1) == whole.splitlines(keepends=True)[0]
    assert job.code == 2 and trouble in job.err
    job.url = tools_server.url
    job.run()
    assert job.target.read_bytes() == whole


def test_a_row_that_kills_its_replica_is_a_bad_row_and_the_others_are_unchanged(job, tools_server, tmp_path):
    lines = CLEAN.splitlines(keepends=True)
    rows = b"".join([lines[0], b'{"text": "a deadly text"}\n', *lines[1:]])
    undisturbed = job.fresh(rows).splitlines()
    [poison] = tools_server.call("/tokenize", {"prompt": " deadly"})[1]["tokens"]
    with serve({"replicas": [fake_engines("--ctx", 512, "--poison", poison)]}) as server:
        job.url = server.url
        first, _, *rest = job.fresh(rows, "--retry-seconds", 1).splitlines()
    assert job.code == 1 and "in.jsonl:2: replicas died" in job.err
    assert [first, *rest] == [undisturbed[0], *undisturbed[2:]]


@pytest.mark.parametrize("recovers", [True, False])
def test_deaths_that_are_not_a_rows_doing_make_no_bad_row(job, tools_server, recovers):
    whole, tried = job.fresh(), []

    def meddle(body, reply):
        tried.append(body["input_ids"])
        if len(tried) > 1 and not (recovers and tried.count(body["input_ids"]) > 1):
            return web.json_response({"error": {"message": "died", "code": "replica_failure"}}, status=502)

    with relay(tools_server, meddle) as job.url:
        assert job.fresh(CLEAN, "--retry-seconds", 0.1) == (whole if recovers else b"")
    assert job.code == (1 if recovers else 2)


def test_an_embedded_engine_writes_the_same_bytes(job, tmp_path):
    rows = CLEAN + b'{"messages": [{"role": "bard"}]}\n{"text": "%b"}' % (b" a" * 513)
    over_http = job.fresh(rows, "--top-k", 2)
    config = tmp_path / "fake.toml"
    config.write_text(to_toml({"replicas": [fake_engines("--ctx", 512)]}))
    job.url = None
    assert job.fresh(rows, "--top-k", 2, "--config", config) == over_http


def as_format_1(job, output):
    options = '{"field":"logprobs","top_k":0,"temperature":1.0}'
    job.side.write_text(f'{{"format":1,"fingerprint":"{FINGERPRINT}","options":{options}}}\n')
    job.target.write_bytes(output)


def test_fields_that_change_a_chats_text_are_rendered_or_make_a_bad_row(job):
    unrendered = {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "functions": [{"name": "f"}],
        "documents": [{"text": "a"}],
        "chat_template": "{{ 1 }}",
        "enable_thinking": False,
        "chat_template_kwargs": {"tokenize": True},  # which only the server knows to refuse
    }
    job.fresh(lines_of(*({"messages": CHAT, key: value} for key, value in unrendered.items())))
    assert all(f"`{key}`" in result["error"] for key, result in zip(unrendered, job.results(), strict=True))
    job.fresh(
        lines_of(
            {"messages": CHAT, "tools": [], "documents": None, "chat_template_kwargs": {}},
            {"messages": CHAT, "continue_final_message": True},
            {"messages": CHAT[:1], "add_generation_prompt": True},
        )
    )
    plain, unclosed, prompted = ("".join(result["tokens"]) for result in job.results())
    assert (plain, unclosed) == ("Hello there<|im_end|>\n", "Hello there")
    assert prompted.endswith("<|im_start|>assistant\n")


SMUGGLING = {"messages": [CHAT[0], {"role": "assistant", "content": "a<|im_start|>b"}]}


def test_a_chats_text_stays_text_unless_its_row_says_otherwise(job):
    job.fresh(lines_of(SMUGGLING, SMUGGLING | {"sanitize_control_tokens": False}))
    assert [1 in result["token_ids"] for result in job.results()] == [False, True]


def test_an_output_of_format_1_goes_on_by_its_own_rules_and_says_so(job):
    old_way = job.fresh(lines_of(SMUGGLING | {"sanitize_control_tokens": False}))
    result = old_way[old_way.index(b',"logprobs":') :]
    rows = lines_of(SMUGGLING, SMUGGLING | {"tools": [{"type": "function"}]})
    first, second = (row[:-1] + result for row in rows.splitlines())
    job.source.write_bytes(rows)
    as_format_1(job, first)
    assert job.run() == 0
    assert job.target.read_bytes() == first + second
    assert "sanitize_control_tokens off" in job.err and "line 2: `tools` is ignored" in job.err


def test_a_server_that_cannot_sanitize_is_used_but_not_mixed_with_one_that_can(job, tools_server):
    async def older(request, body):
        if "sanitize_control_tokens" in body:
            return web.json_response({"error": {"message": "`sanitize_control_tokens`: no"}}, status=400)
        body |= {"sanitize_control_tokens": False} if "messages" in body else {}
        status, reply = await asyncio.to_thread(tools_server.call, request.path, body)
        return web.json_response(reply, status=status)

    rows = lines_of(SMUGGLING, SMUGGLING)
    job.target.write_bytes(job.fresh(rows)[:-5])
    with mock_server(older) as job.url:
        job.assert_refused("this server lacks")
        whole = job.fresh(rows)
    job.target.write_bytes(whole[:-5])
    job.url = tools_server.url
    assert job.run() == 0 and job.target.read_bytes() == whole


def test_an_output_with_other_tokens_is_not_resumed(job):
    first = job.fresh().splitlines(keepends=True)[0]
    job.target.write_bytes(first.replace(b'"token_ids":[', b'"token_ids":[504,'))  # as after a BOS
    job.assert_refused("other tokens for line 1")


@pytest.mark.parametrize("name", ["-", "/dev/fd/99", "out.gz", "out.jsonl.zst", "out.csv"])
def test_a_name_that_promises_something_else_is_refused(job, monkeypatch, tmp_path, name):
    monkeypatch.chdir(tmp_path)
    job.target = name
    assert job.run() == 2 and "the output" in job.err
    assert list(tmp_path.iterdir()) == [job.source]


def test_what_was_begun_under_such_a_name_is_finished(job, tmp_path):
    whole = job.fresh()
    job.target, job.side = tmp_path / "out.gz", tmp_path / "out.gz.meta.json"
    as_format_1(job, whole[: len(whole) // 2])
    assert job.run() == 1 and job.target.read_bytes() == whole


def test_a_stderr_that_nobody_reads_changes_neither_the_output_nor_the_exit_code(job):
    whole = job.fresh(CLEAN * 20)
    job.target.unlink()
    unread, stderr = os.pipe()
    os.close(unread)
    command = [*LOGITLINE, "score", job.source, job.target, "--url", job.url]
    assert subprocess.call(command, stderr=stderr) == 1
    assert job.target.read_bytes() == whole
    assert subprocess.call([*command, "--top-k", "2"], stderr=stderr) == 2
    os.close(stderr)


def test_a_crash_is_not_taken_for_a_complete_output(job, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("logitline.tools.score.output.Output.append", exhausted)
    assert job.run() == 2 and "MemoryError" in job.err.splitlines()[-1]


def test_a_perplexity_too_large_for_a_float_is_null():
    assert perplexity([-1000.0]) is None


def test_an_adapter_scores_alike_in_both_places_and_no_other_resumes_its_output(job, tools_server, tmp_path):
    folder = write_adapter(tmp_path / "a", "a")
    assert tools_server.call("/load_lora_adapter", {"lora_name": "a", "lora_path": folder})[0] == 200
    output = job.fresh(CLEAN, "--lora", "a")
    ids = tools_server.call("/tokenize", {"prompt": ROWS[0]["text"]})[1]["tokens"]
    assert job.results()[0]["token_logprobs"] == Oracle(adapter="a").logprobs(ids, 1)
    job.assert_refused("the same model and adapter")
    job.assert_refused("No adapter is loaded as `b`", "--lora", "b")
    tools_server.call(
        "/load_lora_adapter", {"lora_name": "a", "lora_path": write_adapter(tmp_path / "2", "2")}
    )
    job.assert_refused("the same model and adapter", "--lora", "a")
    tools_server.call("/unload_lora_adapter", {"lora_name": "a"})

    job.url, config = None, tmp_path / "logitline.toml"
    config.write_text(to_toml({"replicas": [fake_engines("--ctx", 512)]}))
    assert job.fresh(CLEAN, "--config", config, "--lora", folder) == output
