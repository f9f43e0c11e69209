import json
import logging
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitline.api.routes import ROUTES
from logitline.dialects.sglang.generate_body import SamplingParams
from tests.support.api import CHAT, COMPLETIONS, HELLO


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", None),
        ("prompt", ""),
        ("prompt", []),
        ("prompt", [[]]),
        ("prompt", 5),
        ("prompt", [1, "a"]),
        ("prompt", [-1]),
        ("prompt", [49_200]),
        ("prompt", [10**30]),
        ("prompt", "\ud800"),
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("max_tokens", "3"),
        ("max_tokens", 10**30),
        ("logprobs", -1),
        ("logprobs", 1025),
        ("logprobs", True),
        ("prompt_logprobs", 1025),
        ("prompt_logprobs_format", "base64"),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", float("inf")),
        ("top_p", 1.5),
        ("top_k", -2),
        ("n", 0),
        ("seed", 2**64),
        ("stop", ""),
        ("min_tokens", 17),
        ("logit_bias", {"cat": 1}),
        ("logit_bias", {"49200": 1}),
        ("logit_bias", {"1": 1e39}),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [49_200]),
        ("stop_token_ids", [-1]),
        ("logprob_token_ids", [49_200]),
        ("logprobs_mode", "logits"),
        ("custom_logit_processor", "other"),
        ("length_penalty", 2),
        ("best_of", 2),
        ("suffix", "x"),
    ],
)
def test_a_bad_field_is_named(api, field, value):
    api.refuses(COMPLETIONS, {"prompt": "a", field: value}, field)


def test_nulls_and_fields_that_change_nothing_pass(api):
    idle = {
        "user": "u",
        "metadata": {"a": None},
        "store": False,
        "service_tier": "auto",
        "prompt_cache_key": "k",
    }
    idle |= {"prompt_cache_retention": "24h", "safety_identifier": "s", "best_of": 1, "tools": []}
    idle |= dict.fromkeys(
        ("model", "lora_path", "stop", "n", "temperature", "stream", "logit_bias", "suffix")
    )
    for path, body in (COMPLETIONS, {"prompt": "a"}), (CHAT, {"messages": HELLO}):
        body |= {"seed": 1, "max_tokens": 3}
        assert api.ok(path, body | idle)["choices"] == api.ok(path, body)["choices"]
    assert api.ok("/generate", {"text": "a"} | idle)["text"]


def test_a_byte_order_mark_changes_nothing(api):
    assert api.ok("/tokenize", b'\xef\xbb\xbf{"prompt": "a"}\r\n')["tokens"] == [81]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"n": %b}' % (b"9" * 5000)]
)
def test_a_body_that_is_no_json_object_is_refused(api, body):
    assert api.error(COMPLETIONS, body)["type"] == "invalid_request_error"


def test_a_wrong_model_route_or_method_gets_a_json_error(api):
    assert api.error(COMPLETIONS, {"prompt": "a", "model": "other"}, 404)["code"] == "model_not_found"
    assert "/openapi.json" in api.error("/v1/embeddings", {}, 404)["message"]
    assert api.send(COMPLETIONS).headers["Allow"] == "POST"


@pytest.mark.parametrize(
    ("limit", "most", "body_of"),
    [
        ("max_prompts", 3, lambda count: {"prompt": ["a"] * count}),
        ("max_n", 3, lambda count: {"n": count}),
        ("max_sequences", 3, lambda count: {"prompt": ["a"] * count}),
        ("max_stop_strings", 3, lambda count: {"stop": ["a"] * count}),
        ("max_stop_length", 3, lambda count: {"stop": "a" * count}),
        ("max_named_ids", 3, lambda count: {"logprob_token_ids": [1] * count}),
        ("max_logprob_values", 3, lambda count: {"logprobs": count - 1}),
        (
            "max_json_depth",
            8,
            lambda count: {
                "user": '[[{\\"[[\\',
                "metadata": json.loads("[" * (count - 1) + "]" * (count - 1)),
            },
        ),
        ("max_json_items", 20, lambda count: {"metadata": ["[]"] * (count - 6)}),
    ],
)
def test_a_limit_admits_its_value_and_names_itself_above_it(api, limit, most, body_of):
    with api.configured({limit: most}):
        api.ok(COMPLETIONS, {"prompt": "a", "max_tokens": 1} | body_of(most))
        assert (
            limit in api.error(COMPLETIONS, {"prompt": "a", "max_tokens": 1} | body_of(most + 1))["message"]
        )


def test_endless_nesting_is_refused(api):
    assert "max_json_depth" in api.error(COMPLETIONS, b"[" * 100_000)["message"]


def test_a_body_above_aiohttps_default_limit_passes(api):
    assert api.choices(prompt="a", user="x" * 2**21)


def test_a_text_that_cannot_fit_is_refused_without_tokenizing_it(api):
    error = api.error(COMPLETIONS, {"prompt": "word " * 2**20})
    assert (error["code"], "characters" in error["message"]) == ("context_length_exceeded", True)


def status_of(api, raw):
    with socket.create_connection(api.address, timeout=60) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\n" + raw)
        return int(connection.recv(100).split()[1])


def test_a_body_that_is_too_large_late_or_broken_is_refused(api):
    chunked = b"Transfer-Encoding: chunked\r\n\r\n"
    with api.configured({"max_body_bytes": 100, "client_timeout": 0.2}):
        assert status_of(api, b"Content-Length: 101\r\n\r\n") == 413
        assert status_of(api, chunked + b"65\r\n" + b" " * 101 + b"\r\n") == 413
        assert status_of(api, b"Content-Length: 50\r\n\r\n{") == 408
        assert status_of(api, chunked + b"zz\r\n") == 400


def test_prompts_and_keys_stay_out_of_the_log(api, caplog, monkeypatch):
    def fail(text, *_):
        raise ValueError(text)

    monkeypatch.setattr(api.service.tokenizer, "encode", fail)
    with caplog.at_level(logging.DEBUG):
        assert api.error(COMPLETIONS, {"prompt": "secret"}, 500)["code"] == "internal"
        assert status_of(api, b"Authorization: Bearer secret\x00\r\n\r\n") == 400
    assert "ValueError" in caplog.text
    assert "secret" not in caplog.text


VALID = {
    COMPLETIONS: {"prompt": "a"},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    "/generate": {"text": "a", "return_logprob": True},
    "/v1/score": {"items": ["a"], "label_token_ids": [1]},
    "/v1/decisions": {"input": "a", "questions": [{"type": "predicate", "instructions": "b"}]},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
    "/abort_request": {"rid": "a"},
}
FIELDS = {route.path: route.body.__struct_fields__ for route in ROUTES if route.path in VALID}
scalars = (
    st.sampled_from([None, True, False, -1, 0, 1, 2, 2**31, 2**64, 10**400, "", "a", "\ud800", "\n\x00%"])
    | st.floats()
)
keys = st.sampled_from(["type", "role", "content", "1", "-1", "\udc00", "regex", "json", "self", "documents"])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(VALID)), st.data())
def test_no_odd_value_gives_a_5xx(api, path, data):
    body = VALID[path] | data.draw(
        st.dictionaries(st.sampled_from(FIELDS[path]), values, min_size=1, max_size=2)
    )
    if path == "/generate" and "sampling_params" not in body:
        names = st.sampled_from(SamplingParams.__struct_fields__)
        body["sampling_params"] = {"max_new_tokens": 2} | data.draw(
            st.dictionaries(names, values, max_size=1)
        )
    response = api.send(path, body)
    assert response.status < 500
    assert "server_error" not in response.text
