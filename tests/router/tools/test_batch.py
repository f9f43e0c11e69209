import asyncio
import gzip
import json
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from openai.types import BatchCreateParams, BatchError, Completion, ErrorObject
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from logitline.api.routes import ROUTES as SERVED
from logitline.engine.calls import DIALECTS
from logitline.tools.batch import routes
from logitline.tools.batch.rows import seed_of
from tests.support.api import CHAT, COMPLETIONS
from tests.support.mock_server import mock_server
from tests.support.server import fake_engines, to_toml, wait_for

# Long enough for the cache to have some of it on a second run.
TEXT = "The keeper of the café counted every ship that passed by the rocks. " * 3
ASK = [{"role": "user", "content": TEXT}]
BODIES = {
    CHAT: {"messages": ASK, "max_tokens": 6, "logprobs": True, "top_logprobs": 2},
    COMPLETIONS: {"prompt": TEXT, "max_tokens": 3, "n": 2, "logprobs": 1},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 4, "metadata": {"created": "kept"}},
    "/v1/messages": {"messages": ASK, "max_tokens": 4},
    "/v1/decisions": {
        "input": TEXT,
        "questions": [{"type": "predicate", "instructions": "?"}],
        "debias": True,
    },
    "/v1/score": {"query": TEXT, "items": ["a"], "label_token_ids": [5, 6]},
    "/generate": {"text": [TEXT, "b"], "sampling_params": [{"max_new_tokens": 2}, {"max_new_tokens": 3}]},
    "/inference/v1/generate": {"token_ids": list(range(40)), "sampling_params": {"max_tokens": 2}},
}


def row(custom_id, url=COMPLETIONS, **body):
    body = body or {"prompt": "a", "max_tokens": 4}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def lines(*rows):
    return b"".join((each if isinstance(each, bytes) else json.dumps(each).encode()) + b"\n" for each in rows)


EVERY_ROUTE = [row(url, url, **body) for url, body in BODIES.items()]
FAULTY = [row("long", prompt="a", max_tokens=9999), b"{", row("other", prompt="a", model="gpt-4o")]


class Job:
    def __init__(self, folder, logitline, url):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self._logitline, self.place = logitline, ["--url", url]

    def run(self, *flags):
        self.code, out, self.err = self._logitline("batch", self.source, self.target, *self.place, *flags)
        assert out == ""
        return self.target.read_bytes()

    def fresh(self, rows, *flags):
        self.source.write_bytes(lines(*rows))
        self.target.unlink(missing_ok=True)
        return self.run(*flags)

    def results(self):
        return [json.loads(line) for line in self.target.read_bytes().splitlines()]

    def bodies(self):
        return [result["response"]["body"] for result in self.results()]

    def assert_refused(self, cause, *flags):
        before = self.target.read_bytes()
        assert self.run(*flags) == before
        assert self.code == 2
        assert cause in self.err.splitlines()[-1]


@pytest.fixture
def job(tmp_path, logitline, tools_server):
    return Job(tmp_path, logitline, tools_server.url)


@pytest.fixture
def relayed(job, tools_server):
    """The job, with `await job.meddle(body, reply)` before the router, which may give another answer."""

    async def handler(request, body):
        status, reply = await asyncio.to_thread(tools_server.call, request.path, body)
        instead = await job.meddle(body, reply) if "prompt" in body else None
        return web.json_response(reply, status=status) if instead is None else instead

    with mock_server(handler) as url:
        job.place = ["--url", url]
        yield job


def failure(status, code=None):
    return web.json_response({"error": {"message": "no", "code": code}}, status=status)


def test_a_batch_and_an_engine_have_every_route_that_runs_the_model():
    served = {each.path: each.body for each in SERVED}
    assert {path: served[path] for path in routes.ROUTES} == {p: d.schema for p, d in DIALECTS.items()}
    assert BODIES.keys() == DIALECTS.keys()


def test_results_have_the_types_of_the_openai_package(job):
    job.fresh(EVERY_ROUTE[:3] + FAULTY)
    results = job.results()
    assert all(list(result) == ["id", "custom_id", "response", "error"] for result in results)
    for result, shape in zip(results, (ChatCompletion, Completion, Response), strict=False):
        assert result["custom_id"] in typing.get_args(typing.get_type_hints(BatchCreateParams)["endpoint"])
        assert list(result["response"]) == ["status_code", "request_id", "body"]
        assert (result["response"]["status_code"], result["error"]) == (200, None)
        shape.model_validate(result["response"]["body"], strict=True)
    assert results[2]["response"]["body"]["metadata"] == {"created": "kept"}
    assert ErrorObject.model_validate(results[3]["response"]["body"]["error"]).param == "prompt"
    assert BatchError.model_validate(results[4]["error"], strict=True).line == 5


def test_a_result_is_the_servers_reply_under_the_rows_seed(job, tools_server):
    job.fresh(
        [row("a"), row("b"), row("c", prompt="a", max_tokens=4, seed=7, request_id="mine")], "--seed", 3
    )
    a, b, c = job.bodies()
    # The first 53 bits of the SHA-256 of "3:a".
    assert (a["seed"], b["seed"], c["seed"]) == (0x3D95C5CEEB49F4 >> 3, seed_of(3, "b"), 7)
    assert a["choices"] != b["choices"]
    assert c["id"] == "cmpl-mine"
    for body in a, b, c:
        direct = tools_server.call(COMPLETIONS, {"prompt": "a", "max_tokens": 4, "seed": body["seed"]})[1]
        assert body["choices"] == direct["choices"]
    job.fresh([row("b"), row("a")], "--seed", 3)
    assert job.bodies() == [b, a]


def test_the_bytes_depend_neither_on_concurrency_nor_on_the_cache_nor_on_the_place(job, tmp_path):
    whole = job.fresh(EVERY_ROUTE + FAULTY)
    assert [result["response"]["status_code"] for result in job.results()[:9]] == [200] * 8 + [400]
    assert job.fresh(EVERY_ROUTE + FAULTY, "--concurrency", 1) == whole
    (tmp_path / "c.toml").write_text(to_toml({"replicas": [fake_engines("--ctx", 512)]}))
    job.place = ["--config", tmp_path / "c.toml"]
    assert job.fresh(EVERY_ROUTE + FAULTY) == whole


def test_a_run_that_was_cut_anywhere_resumes_to_the_same_bytes(job):
    whole = job.fresh(FAULTY + EVERY_ROUTE)
    for length in 0, 10, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1, len(whole):
        job.target.write_bytes(whole[:length])
        assert (job.run(), job.code) == (whole, 1)
        assert "11 rows, 3 bad" in job.err


def test_bad_rows_are_reported_by_number_and_disturb_no_other(job):
    bad = {
        "is not JSON": b"{",
        "Expected `object`": [1],
        "missing required field `custom_id`": {"url": CHAT, "body": {}},
        "unknown field `seed`": row("s") | {"seed": 1},
        "`$.method`": row("m") | {"method": "GET"},
        "`url` is '/flush_cache'": row("u", "/flush_cache"),
        "no streams": row("t", prompt="a", stream=True),
        "must be finite": row("n", prompt="a", temperature=float("nan")),
        "valid Unicode": row("\ud800"),
        "not UTF-8": b'"\xe9"',
        "same `custom_id`": row("first"),
        "`sampling_params`": row("g", "/generate", text="a", sampling_params=3),
        "--ignore-model": row("o", prompt="a", model="gpt-4o"),
    }
    job.fresh([row("first"), b"", *bad.values(), row("last")])
    assert job.code == 1
    first, *others, last = job.results()
    for number, (cause, result, report) in enumerate(zip(bad, others, job.err.splitlines(), strict=False), 3):
        assert report.startswith(f"{job.source}:{number}: ")
        assert cause in report
        assert (
            result["error"]["line"] == number if result["error"] else result["response"]["status_code"] >= 400
        )
    assert len(others) == len(bad)
    job.fresh([row("first"), row("last")])
    assert (job.results(), job.code) == ([first, last], 0)


def test_a_file_for_another_service_runs_on_the_served_model(job):
    job.fresh([row("a", prompt="a", model="gpt-4o")], "--ignore-model")
    assert job.code == 0
    job.assert_refused("--seed 0 and with --ignore-model")


def test_a_packed_array_from_windows_gives_the_same_bytes(job):
    whole = job.fresh(EVERY_ROUTE[:2])
    job.target.unlink()
    job.source = job.source.with_name("in.json.gz")
    text = json.dumps(EVERY_ROUTE[:2], indent=2, ensure_ascii=False, sort_keys=True).replace("\n", "\r\n")
    job.source.write_bytes(gzip.compress(text.encode("utf-8-sig")))
    assert job.run() == whole


def test_an_output_of_other_rows_or_another_seed_is_left_as_it_is(job):
    job.fresh([row("a"), row("b")])
    job.assert_refused("was begun with --seed 0", "--seed", 1)
    job.source.write_bytes(lines(row("a"), row("b", prompt="edited")))
    job.assert_refused("does not match line 2")


def test_a_run_does_not_resume_on_a_server_that_answers_otherwise(relayed):
    async def meddle(body, reply):
        reply["choices"][0]["text"] += suffix

    relayed.meddle, suffix = meddle, ""
    relayed.fresh([row("a")])
    relayed.source.write_bytes(lines(row("a"), row("b")))
    suffix = "!"
    relayed.assert_refused("has another result for")


def test_other_weights_stop_the_run_before_their_first_row(relayed):
    async def meddle(body, reply):
        if body["prompt"] == "late":
            reply["choices"][0]["weight_versions"] = [{"system_fingerprint": "new"}]

    relayed.meddle = meddle
    relayed.fresh([row("a"), row("b", prompt="late")])
    assert (relayed.code, len(relayed.results())) == (2, 1)
    assert "the fingerprint changed" in relayed.err


def test_passing_faults_change_no_byte(relayed):
    faults = [429, "abort", 503, 502]

    async def meddle(body, reply):
        match faults.pop() if faults else None:
            case "abort":
                reply["choices"][0]["finish_reason"] = "abort"
            case int(status):
                return failure(status, "replica_failure" if status == 502 else None)

    relayed.meddle, rows = meddle, [row("a"), row("b"), row("c")]
    assert relayed.fresh(rows) == relayed.fresh(rows)
    assert (faults, relayed.code) == ([], 0)


@pytest.mark.parametrize(
    ("status", "code", "written"),
    [(502, "replica_failure", 3), (503, None, 1), (429, None, 1), (404, None, 1)],
)
def test_a_lasting_fault_is_written_only_if_it_is_the_rows(relayed, status, code, written):
    async def meddle(body, reply):
        return failure(status, code) if body["prompt"] == "fatal" else None

    relayed.meddle = meddle
    relayed.fresh([row("a"), row("b", prompt="fatal"), row("c")], "--retry-seconds", 0)
    assert (len(relayed.results()), relayed.code) == (written, 1 if code else 2)
    assert f"{relayed.source}:2: " in relayed.err


def test_a_slow_row_idles_no_slot_and_only_a_window_of_rows_is_read(relayed):
    seen, window_is_full = [], asyncio.Event()

    async def meddle(body, reply):
        if body["prompt"] == "slow":
            await asyncio.wait_for(window_is_full.wait(), 60)
            await asyncio.sleep(0.05)  # for a row too many to show itself
        seen.append(body["prompt"])
        if len(seen) == 63:
            window_is_full.set()

    relayed.meddle = meddle
    rows = [row(str(at), prompt="a" if at else "slow", max_tokens=1) for at in range(70)]
    relayed.fresh(rows, "--concurrency", 2)
    assert seen.index("slow") == 63
    assert [result["custom_id"] for result in relayed.results()] == [each["custom_id"] for each in rows]


def test_an_aborted_reply_of_any_route_is_recognized(tools_server):
    bodies = {url: BODIES[url] for url in (CHAT, "/v1/messages", "/v1/responses", "/generate")}
    tools_server.call("/pause_generation", {"mode": "hold"})
    try:
        with ThreadPoolExecutor(len(bodies)) as pool:
            replies = pool.map(tools_server.call, bodies, bodies.values())
            wait_for(lambda: tools_server.status()["open_requests"] == len(bodies))
            tools_server.call("/abort_request", {"abort_all": True})
            assert [(status, routes.was_aborted(reply)) for status, reply in replies] == [(200, True)] * 4
    finally:
        tools_server.call("/continue_generation", {})
