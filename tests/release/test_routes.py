"""Every field of every route's reply, from the real router and worker."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.release.pins import Pins
from tests.release.replies import ADMIN_KEY, API_KEY, lasting
from tests.support.api import CHAT, COMPLETIONS, Client, joined
from tests.support.server import wait_for

PINS = Pins("routes")

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Café?"}, {"type": "text", "text": "Yes or no"}]},
]
TEXT = {"prompt": "the café", "max_tokens": 3, "seed": 1}
TALK = {"messages": MESSAGES, "max_tokens": 3, "seed": 1}
SHORT_TALK = TALK | {"messages": [{"role": "developer", "content": "a"}]}
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}
SAMPLING |= {"frequency_penalty": 0.3, "presence_penalty": 0.1, "logit_bias": {"70": 2.5}}
DRAW = {"max_new_tokens": 3, "sampling_seed": 1}
IGNORED = {"user": "u", "metadata": {}, "store": False, "service_tier": "auto", "safety_identifier": "s"}
IGNORED |= {"prompt_cache_key": "k", "best_of": 1, "tools": [], "spaces_between_special_tokens": False}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "additionalProperties": False}
QUESTIONS = [
    {"type": "predicate", "name": "p", "instructions": "Is it?"},
    {
        "type": "choice",
        "instructions": "Which?",
        "choices": [{"value": "a", "description": "A"}, {"value": True}],
    },
    {"type": "score", "instructions": "How?", "levels": [{"label": "1"}, {"label": "10"}]},
]


def text(**fields):
    return COMPLETIONS, TEXT | fields


def talk(**fields):
    return CHAT, TALK | fields


def generate(sampling=(), **fields):
    return "/generate", {"text": "the café", "sampling_params": DRAW | dict(sampling)} | fields


# Id 0 ends a reply, 1 is another special token, 66 is "a" and 67 is "b".
STREAMABLE = {
    "completion": (COMPLETIONS, {"prompt": "the café", "seed": 1, "model": "tiny", "stop": None} | IGNORED),
    "completion batch": text(prompt=[[5, 6], [7]], n=2, return_token_ids=True, cache_salt="s"),
    "completion best_of": text(n=2, best_of=2),
    "completion echo": text(echo=True, logprobs=1, add_special_tokens=False),
    "completion processed": text(logprobs=2, logprobs_mode="processed_logprobs", **SAMPLING),
    "completion named ids": text(
        logprobs=1,
        logprob_token_ids=[9],
        allowed_token_ids=[66, 67],
        logprobs_mode="processed",
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    ),
    "completion prompt entries": text(
        prompt="the cat", max_tokens=0, prompt_logprobs=1, logprob_token_ids=[9]
    ),
    "completion packed": text(
        prompt_logprobs=2, prompt_logprobs_format="base64", logprobs_mode="scaled", temperature=2
    ),
    "completion end id": text(logit_bias={"0": 100}, min_tokens=2, logprobs=0),
    "completion past the end": text(logit_bias={"0": 100}, ignore_eos=True, skip_special_tokens=False),
    "completion stop id": text(logit_bias={"66": 100}, stop_token_ids=[66]),
    "completion stop string": text(logit_bias={"66": 100}, stop="aa", logprobs=0),
    "completion stop kept": text(logit_bias={"66": 100}, stop=["b", "aa"], include_stop_str_in_output=True),
    "completion beams": text(use_beam_search=True, n=2, length_penalty=0.5, logprobs=0),
    "completion regex": text(max_tokens=9, structured_outputs={"regex": "[a-z]{3}"}),
    "completion choice": text(max_tokens=9, response_format={"type": "choice", "choice": ["yes", "no"]}),
    "completion no repeat": text(
        logit_bias={"66": 100}, custom_logit_processor="no_repeat", custom_params={"ngram_size": 2}
    ),
    "completion budget": text(
        custom_logit_processor="ThinkingBudget", custom_params={"thinking_budget": 1, "end_token_id": 67}
    ),
    "chat": talk(n=2, **SAMPLING),
    "chat to its end": talk(max_tokens=None, logit_bias={"0": 100}, min_tokens=2),
    "chat logprobs": talk(
        max_tokens=None, max_completion_tokens=2, logprobs=True, top_logprobs=1, return_token_ids=True
    ),
    "chat prompt entries": (CHAT, SHORT_TALK | {"prompt_logprobs": 0, "add_generation_prompt": False}),
    "chat continued": talk(
        messages=[*MESSAGES, {"role": "assistant", "content": "No, "}], continue_final_message=True
    ),
    "chat variables": talk(chat_template_kwargs={"opening": "So"}),
    "chat schema": talk(
        max_tokens=20, response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    ),
    "chat object": talk(response_format={"type": "json_object"}),
    "chat beams": talk(use_beam_search=True, n=2),
    "generate": generate(SAMPLING, rid="mine"),
    "generate logprobs": generate(
        {"temperature": 0.5, "max_new_tokens": 2},
        return_logprob=True,
        logprob_start_len=4,
        top_logprobs_num=1,
        token_ids_logprob=[9],
        return_text_in_logprobs=True,
    ),
    "generate batch": generate(
        text=None,
        input_ids=[[5, 6], [7]],
        sampling_params=[DRAW | {"n": 2}, DRAW | {"n": 2, "temperature": 0}],
        return_logprob=[False, True],
    ),
    "generate end id": generate({"logit_bias": {"0": 100}, "min_new_tokens": 1}),
    "generate stop string": generate({"logit_bias": {"66": 100}, "stop": "aa", "no_stop_trim": True}),
    "generate regex": generate({"regex": "[a-z]{3}", "max_new_tokens": 9}),
}
PLAIN = {
    "score": ("/v1/score", {"query": "the ", "items": ["a", "b"], "label_token_ids": [66, [67, 68]]}),
    "score of ids": (
        "/v1/score",
        {
            "query": [5],
            "items": [[6]],
            "label_token_ids": [66, 67],
            "item_first": True,
            "apply_softmax": True,
        },
    ),
    "decisions": ("/v1/decisions", {"input": "the café", "questions": QUESTIONS}),
    "decisions of messages": (
        "/v1/decisions",
        {
            "input": [{"role": "user", "content": [{"type": "input_json", "data": {"a": 1}}]}],
            "questions": QUESTIONS[:1],
        },
    ),
    "tokenize": ("/tokenize", {"prompt": "the café<|end|>"}),
    "tokenize a chat": ("/tokenize", {"messages": MESSAGES}),
    "detokenize": ("/detokenize", {"tokens": [259, 300, 0, 66]}),
    **{path: (path, None) for path in ("/v1/models", "/model_info", "/get_model_info", "/health", "/status")},
}
REFUSED = {
    "unknown field": text(colour=1),
    "no such model": text(model="other"),
    "id out of range": text(prompt=[301]),
    "empty prompt": text(prompt=[]),
    "past the context": text(max_tokens=600),
    "past a limit": text(n=9),
    "large body": text(prompt="a" * 100_001),
    "all masked": text(allowed_token_ids=[66], stop_token_ids=[66], min_tokens=2),
    "no such processor": text(custom_logit_processor="other"),
    "beams with top_k": text(use_beam_search=True, n=2, top_k=5),
    "generate without a prompt": generate(text=None),
    "streamed refusal": text(max_tokens=600, stream=True),
}
UNROUTED = {"no such route": ("/v1/nothing", {}), "wrong method": (COMPLETIONS, None)}
# These quote a library, whose words may change.
REFUSED_IN_OTHER_WORDS = {
    "not JSON": (COMPLETIONS, b"{"),
    "out of range": text(top_p=2),
    "wrong type": talk(messages="hi"),
    "bad grammar": text(structured_outputs={"regex": "("}),
    "failing processor": text(custom_logit_processor="no_repeat", custom_params={}),
    "no labels": ("/v1/score", {"items": ["a"], "label_token_ids": []}),
    "no questions": ("/v1/decisions", {"input": "a", "questions": []}),
}


@pytest.fixture
def call(server, checkpoints):
    def send(path, body=None, key=API_KEY, method=None):
        response = Client(server.url).send(path, body, key=key, method=method)
        kind = response.headers.get_content_type()
        content = json.loads(response.text) if kind == "application/json" else response.text
        return {"status": response.status, "type": kind, "body": lasting(content, checkpoints)}

    return send


@pytest.mark.parametrize("name", STREAMABLE | PLAIN | REFUSED)
def test_a_reply_keeps_its_fields(call, name):
    PINS.hold(name, call(*(STREAMABLE | PLAIN | REFUSED)[name]))


@pytest.mark.parametrize("name", UNROUTED)
def test_an_unknown_route_keeps_its_reply_up_to_the_sentence_that_names_it(call, name):
    reply = call(*UNROUTED[name])
    error = reply["body"]["error"]
    error["message"] = error["message"].partition(" This server has no ")[0]
    PINS.hold(name, reply)


@pytest.mark.parametrize("name", REFUSED_IN_OTHER_WORDS)
def test_a_refusal_keeps_its_status_param_and_code(call, name):
    reply = call(*REFUSED_IN_OTHER_WORDS[name])
    assert reply["body"]["error"].pop("message")
    PINS.hold(name, reply)


@pytest.mark.parametrize("name", STREAMABLE)
def test_a_stream_keeps_its_frames_and_adds_up_to_the_released_reply(call, name):
    path, body = STREAMABLE[name]
    usage = {} if path == "/generate" else {"stream_options": {"include_usage": True}}
    reply = call(path, body | usage | {"stream": True})
    *frames, done, rest = reply["body"].split("\n\n")
    assert (reply["status"], reply["type"], done, rest) == (200, "text/event-stream", "data: [DONE]", "")
    assert all(frame.startswith("data: ") for frame in frames)
    # Where chunks are cut depends on timing, so only their sum is held.
    chunks = [json.loads(frame.removeprefix("data: ")) for frame in frames]
    if path == "/generate":
        last = {chunk.pop("index", None): chunk for chunk in chunks}
        whole = last[None] if None in last else [last[index] for index in range(len(last))]
    else:
        keys = {key for chunk in chunks for choice in chunk["choices"] for key in choice}
        PINS.hold(f"{name}, streamed", {"object": chunks[0]["object"], "keys": dict.fromkeys(sorted(keys))})
        whole = joined(chunks)
    PINS.hold(name, {"status": 200, "type": "application/json", "body": lasting(whole)})


def test_a_drawn_seed_is_reported_and_replays(call):
    drawn = call(*text(seed=None))
    assert call(*text(seed=drawn["body"]["seed"])) == drawn
    drawn = call(*generate({"sampling_seed": None}))
    assert call(*generate({"sampling_seed": drawn["body"]["meta_info"]["seed"]})) == drawn


def test_each_route_keeps_its_key(call):
    keys = {"none": None, "wrong": "wrong", "api": API_KEY, "admin": ADMIN_KEY}
    reads = ["/", "/health", "/openapi.json", "/status", "/metrics", "/v1/models", "/flush_cache"]
    statuses = {path: {name: call(path, key=key)["status"] for name, key in keys.items()} for path in reads}
    PINS.hold("keys", statuses)
    PINS.hold("no key", call(*text(), key=None))
    PINS.hold("api key for admin", call("/pause_generation", {}))
    PINS.hold("page", call("/")["type"])


def test_the_admin_routes_keep_their_replies(call):
    def admin(name, path, body=None):
        PINS.hold(name, call(path, body, ADMIN_KEY, "POST"))

    admin("flush", "/flush_cache")
    admin("abort nothing", "/abort_request", {"rid": "nobody"})
    admin("abort without a rid", "/abort_request", {})
    held = {"generate": generate(rid="held"), "completion": text(), "score": PLAIN["score"]}
    with ThreadPoolExecutor(len(held)) as pool:
        try:
            admin("pause", "/pause_generation")
            replies = {name: pool.submit(call, *request) for name, request in held.items()}
            wait_for(lambda: call("/status")["body"]["open_requests"] == len(held))
            PINS.hold("status while paused", call("/status"))
            admin("abort one", "/abort_request", {"rid": "held"})
            replies["generate"].result()
            admin("abort all", "/abort_request", {"abort_all": True})
        finally:
            admin("continue", "/continue_generation", {})
    PINS.hold("aborted", {name: reply.result() for name, reply in replies.items()})


def test_a_weight_update_keeps_its_replies(call, checkpoints):
    def update(folder, **fields):
        return call(
            "/update_weights_from_disk", {"model_path": str(checkpoints / folder)} | fields, ADMIN_KEY
        )

    failed = update("absent")
    assert failed["body"].pop("message") == failed["body"]["error"].pop("message")
    PINS.hold("failed update", failed)
    try:
        PINS.hold("update", update("second", weight_version=2, abort_all_requests=True))
        PINS.hold("after the update", [call("/model_info"), call(*text(logprobs=0))])
    finally:
        assert update("first", weight_version="default")["status"] == 200


def test_metrics_keep_their_names_types_and_labels(call):
    call(*text())
    reply = call("/metrics")
    types = dict(re.findall(r"^# TYPE (logitline_\w+) (\w+)$", reply["body"], re.MULTILINE))
    series = re.findall(r"^(logitline_\S+) ", reply["body"], re.MULTILINE)
    PINS.hold("/metrics", {"type": reply["type"], "types": types, "series": dict.fromkeys(series)})


def test_openapi_keeps_its_paths_and_request_fields(server):
    document = server.call("/openapi.json")[1]

    def names(schema, prefix):
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        yield from (f"{prefix}={word}" for word in schema.get("enum", ()))
        for option in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
            yield from names(option, prefix)
        for name, field in schema.get("properties", {}).items():
            yield f"{prefix}.{name}"
            yield from names(field, f"{prefix}.{name}")

    def fields(operation):
        content = operation.get("requestBody", {}).get("content", {})
        return dict.fromkeys(names(content.get("application/json", {}).get("schema", {}), ""))

    paths = document["paths"]
    PINS.hold(
        "/openapi.json", {path: {verb: fields(paths[path][verb]) for verb in paths[path]} for path in paths}
    )
