import json
import random
from collections import Counter

import pytest
from aiohttp import web

from tests.support.mock_server import mock_server

QUICK = ["--prompts", 2, "--max-tokens", 6, "--concurrency", 4]
EXTENSIONS = {"ignore_eos", "return_token_ids", "cache_salt", "return_tokens_as_token_ids"}


class Peer:
    """A server whose tokens are characters, and whose numbers move under one condition."""

    def __init__(self, shape="vllm", drifts=None):
        self.shape, self.drifts = shape, drifts
        self.seen = Counter()

    async def __call__(self, request, body):
        if self.shape == "strict" and body.keys() & EXTENSIONS:
            return web.json_response({"error": {"message": "unknown field"}}, status=400)
        prompt = body["prompt"] if isinstance(body["prompt"], list) else list(body["prompt"].encode())
        self.seen[tuple(prompt)] += 1
        times = self.seen[tuple(prompt)]
        # verify asks three times alone, and then among other requests.
        conditions = {"warm cache": times > 1, "repeat": times == 3, "under load": times > 3}
        shift = 1e-6 * (conditions | {"rescored": "echo" in body}).get(self.drifts, False)
        seed = body["seed"] + (self.drifts == "tokens" and times > 3)
        output = random.Random(seed).choices(range(97, 123), k=body["max_tokens"])
        ids = prompt + output
        first = 0 if "echo" in body and self.shape != "llama" else len(prompt)
        values = [-(1 + (at * token) % 7) - shift for at, token in enumerate(ids)][first:]
        other = -9.0 - 1e-6 * (self.drifts == "alternatives" and times > 3)
        choice = {"text": bytes(output).decode()}
        if self.shape == "llama":
            top = [{"id": 0, "token": "?", "logprob": other}]
            entries = zip(output, values, strict=True)
            content = [{"id": i, "token": "", "logprob": value, "top_logprobs": top} for i, value in entries]
            choice["logprobs"] = {"content": content}
        elif self.shape != "no logprobs":
            tokens, tops = list(map(chr, ids[first:])), [{"?": other}] * len(values)
            choice["logprobs"] = {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops}
        if self.shape == "vllm":
            choice |= {"token_ids": output, "prompt_token_ids": prompt}
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}


def verdicts(logitline, url, *flags):
    code, out, _ = logitline("verify", url, *QUICK, "--json", *flags)
    return code, {check["name"]: check["verdict"] for check in json.loads(out)["checks"]}


def exact_but(changes):
    return dict.fromkeys(["repeat", "warm cache", "under load", "rescored"], "exact") | changes


def test_our_own_router_is_exact(logitline, tools_server):
    assert verdicts(logitline, tools_server.url) == (0, exact_but({}))
    assert verdicts(logitline, tools_server.url, "--chat") == (0, exact_but({"rescored": "not checked"}))


@pytest.mark.parametrize("shape", ["vllm", "strict"])
@pytest.mark.parametrize("condition", ["repeat", "warm cache", "under load", "rescored"])
def test_drift_is_blamed_on_its_condition_alone(logitline, shape, condition):
    with mock_server(Peer(shape, condition)) as url:
        assert verdicts(logitline, url) == (1, exact_but({condition: "drift"}))


@pytest.mark.parametrize("drifts", ["under load", "tokens", "alternatives"])
def test_llama_cpps_shape_is_compared_but_cannot_be_rescored(logitline, drifts):
    with mock_server(Peer("llama", drifts)) as url:
        assert verdicts(logitline, url) == (1, exact_but({"under load": "drift", "rescored": "not checked"}))


def test_a_tolerance_excuses_small_gaps_but_not_other_tokens(logitline):
    for drifts, code, verdict in [("under load", 0, "within tolerance"), ("tokens", 1, "drift")]:
        with mock_server(Peer("vllm", drifts)) as url:
            assert verdicts(logitline, url, "--tolerance", 1e-5) == (code, exact_but({"under load": verdict}))


def test_the_table_gives_counts_the_gap_and_what_was_not_checked(logitline):
    with mock_server(Peer("llama", "warm cache")) as url:
        code, out, _ = logitline("verify", url, *QUICK)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert code == 1
    assert "warm cache 0 of 2 12 of 12 1e-06 drift" in lines
    assert "rescored: the server gives no logprobs for a prompt" in lines


def test_a_server_without_logprobs_does_not_pass(logitline):
    with mock_server(Peer("no logprobs")) as url:
        code, _, err = logitline("verify", url, *QUICK)
    assert code == 2 and "no logprobs" in err
