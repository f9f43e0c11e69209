import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from logitline.dialects.replies import deferred
from logitline_protocol.lines import Beam, Begin, Live, Params, Token
from tests.support.api import running_api
from tests.support.server import fake_engines, wait_for

GENERATE = "/generate"
PROMPT = [504, 3575, 282, 4649]
SEARCH = {"beam_width": 3, "n": 2, "max_new_tokens": 5, "ignore_eos": True, "sampling_seed": 1}
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [9], "logprob_start_len": 2}
BODY = {"input_ids": PROMPT, "sampling_params": SEARCH, "rid": "mine"} | LOGPROBS


def stable(result):
    return result | {"meta_info": result["meta_info"] | {"e2e_latency": 0, "cached_tokens": 0}}


def searched(fake, kind, **params):
    lines = fake.lines(Begin(0, 5, PROMPT, Params(beams=3, live=1, **params)))
    return [line for line in lines if isinstance(line, kind)]


def test_the_reply_is_the_best_beam_with_the_best_n_in_its_meta_info(api, fake):
    reply = api.ok(GENERATE, BODY | {"sampling_params": SEARCH | {"length_penalty": 0.5}})
    meta, tokens = reply["meta_info"], [line.id for line in searched(fake, Token)]
    best, second = beams = meta["beam_results"]
    assert [best["output_ids"], second["output_ids"]] == [tokens[:5], tokens[5:10]]
    assert [
        (beam["meta_info"]["sequence_score"], beam["meta_info"]["cumulative_logprob"]) for beam in beams
    ] == [(line.score, line.cumulative) for line in searched(fake, Beam, length_penalty=0.5)[:2]]
    assert (reply["text"], reply["output_ids"]) == (best["text"], best["output_ids"])
    assert best["meta_info"].items() <= meta.items()
    assert (meta["completion_tokens"], meta["logprobs_mode"]) == (10, "raw")


def test_each_step_is_a_chunk_with_the_whole_live_beams(api, fake):
    *chunks, last = api.stream(GENERATE, BODY)
    assert stable(last) == stable(api.ok(GENERATE, BODY))
    assert len(chunks) == 4
    expected = [[]]
    for chunk, line in zip(chunks, searched(fake, Live), strict=True):
        expected = [[*expected[parent], token] for parent, token in zip(line.parents, line.ids, strict=True)]
        beams = chunk["meta_info"]["beam_results"]
        assert [beam["output_ids"] for beam in beams] == expected
        assert chunk["meta_info"]["input_token_logprobs"] == last["meta_info"]["input_token_logprobs"]
        for beam, ids, total in zip(beams, expected, line.sums, strict=True):
            meta = beam["meta_info"]
            scores = [fake.scores(PROMPT + ids[:at], token, 2, (9,)) for at, token in enumerate(ids)]
            assert [entry[0] for entry in meta["output_token_logprobs"]] == [each.logprob for each in scores]
            assert [[e[1] for e in row] for row in meta["output_top_logprobs"]] == [s.top_ids for s in scores]
            assert (meta["finish_reason"], meta["cumulative_logprob"]) == (None, total)
            assert meta["sequence_score"] == pytest.approx(total / len(ids))
            assert beam["text"] == api.service.tokenizer.decode(ids).rstrip("\ufffd")


def test_searches_and_samples_share_a_batch(api, monkeypatch):
    samples = {"n": 2, "max_new_tokens": 3, "sampling_seed": 1}
    body = BODY | {"input_ids": [PROMPT] * 3, "sampling_params": [SEARCH, samples, SEARCH | {"n": 3}]}
    replies = [stable(reply) for reply in api.ok(GENERATE, body)]
    assert [len(reply["meta_info"].get("beam_results", ())) for reply in replies] == [2, 0, 0, 3]
    monkeypatch.setattr(deferred, "PART", 3)
    assert [stable(reply) for reply in api.ok(GENERATE, body)] == replies
    last = {chunk.pop("index"): stable(chunk) for chunk in api.stream(GENERATE, body)}
    assert last == dict(enumerate(replies))


def test_a_failover_changes_no_chunk(api, tmp_path):
    def disturbed(after):
        flags = "--fault", "die", "--fault-after", after, "--fault-once", tmp_path / str(after)
        with running_api(fake_engines("--vocab", 49_200, *flags)) as other:
            chunks = other.stream(GENERATE, BODY)
            wait_for(lambda: other.ok("/status")["replicas"][0]["restarts"] == 1)
            return [stable(chunk) for chunk in chunks]

    # Among the LP lines of the second step, and in the second result.
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(disturbed, (7, 31))) == [[stable(c) for c in api.stream(GENERATE, BODY)]] * 2


def test_an_aborted_stream_ends_without_output(slow_api):
    body = BODY | {"sampling_params": SEARCH | {"max_new_tokens": 4000}, "stream": True}
    with closing(HTTPConnection(*slow_api.address, timeout=60)) as connection:
        connection.request("POST", GENERATE, json.dumps(body))
        response = connection.getresponse()
        assert len(json.loads(response.readline()[6:])["output_ids"]) == 1
        slow_api.ok("/abort_request", {"rid": "mine"})
        last = json.loads(response.read().split(b"\n\n")[-3].strip()[6:])
    assert (last["output_ids"], last["meta_info"]["finish_reason"]) == ([], {"type": "abort"})
    slow_api.wait_until_idle()


def test_only_a_stream_needs_the_feature():
    with running_api(fake_engines("--features", "exact,beams")) as api:
        body = {"input_ids": PROMPT, "sampling_params": SEARCH}
        assert len(api.ok(GENERATE, body)["meta_info"]["beam_results"]) == 2
        assert "'live'" in api.refuses(GENERATE, body | {"stream": True}, "stream")


@pytest.mark.parametrize(
    ("sampling", "field"),
    [
        ({"n": 4}, "sampling_params.n"),
        ({"top_k": 5}, "top_k"),
        ({"regex": "a+", "ignore_eos": False}, "regex"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"beam_width": 1, "length_penalty": 2}, "length_penalty"),
    ],
)
def test_what_a_search_cannot_do_is_refused(api, sampling, field):
    assert "use_beam_search" not in api.refuses(
        GENERATE, BODY | {"sampling_params": SEARCH | sampling}, field
    )
