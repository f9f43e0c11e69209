"""Fields of vLLM and SGLang that clients really set."""

import pytest

from tests.support.api import CHAT, COMPLETIONS, HELLO, joined

TEXT = {"prompt": "The capital of", "seed": 1, "max_tokens": 4}
TALK = {"messages": HELLO, "seed": 1, "max_tokens": 4}
BOTH_ROUTES = pytest.mark.parametrize(("path", "body"), [(COMPLETIONS, TEXT), (CHAT, TALK)])
EBNF, LARK = '# yes\nroot\n  ::= "a"', 'start: "a ::= b"'


@pytest.fixture
def sent(api, monkeypatch):
    """The first sequence that a request gives the fleet."""
    requests, start = [], api.service.start
    monkeypatch.setattr(api.service, "start", lambda request: requests.append(request) or start(request))

    def send(path, body):
        api.ok(path, body)
        return requests[-1].begins[0]

    return send


@BOTH_ROUTES
@pytest.mark.parametrize(
    ("fields", "kind", "source"),
    [
        ({"guided_json": {"const": None}}, "json_schema", '{"const":null}'),
        ({"guided_json": {}}, "json_schema", "{}"),
        ({"guided_regex": "a+", "guided_decoding_backend": "xgrammar"}, "regex", "a+"),
        ({"guided_choice": ["a"], "response_format": {"type": "text"}}, "choice", '["a"]'),
        ({"guided_grammar": LARK}, "lark", LARK),
        ({"structured_outputs": {"grammar": EBNF, "json_object": False}}, "ebnf", EBNF),
        ({"structured_outputs": {"json_object": True}}, "json_schema", '{"type":"object"}'),
        ({"ebnf": EBNF, "regex": ""}, "ebnf", EBNF),
        ({"regex": "a+"}, "regex", "a+"),
        ({"json_schema": "{}"}, "json_schema", "{}"),
        ({"regex": "", "guided_json": "", "guided_choice": [], "ignore_eos": True}, None, ""),
        ({"structured_outputs": {"regex": ""}}, "regex", ""),
    ],
)
def test_each_spelling_gives_its_grammar(sent, path, body, fields, kind, source):
    params = sent(path, body | fields).params
    assert (params.grammar_kind, params.grammar) == (kind, source)


def test_generate_takes_ebnf_beside_empty_fields(api, sent):
    sampling = {"max_new_tokens": 1, "ebnf": EBNF, "regex": "", "json_schema": ""}
    assert sent("/generate", {"text": "a", "sampling_params": sampling}).params.grammar_kind == "ebnf"
    api.refuses("/generate", {"text": "a", "sampling_params": sampling | {"regex": "a"}}, "ebnf")
    for empty, kind in (
        ({"regex": "", "json_schema": ""}, None),
        ({"ebnf": ""}, None),
        ({"regex": ""}, None),
    ):
        body = {"text": "a", "sampling_params": {"max_new_tokens": 1} | empty}
        assert sent("/generate", body).params.grammar_kind == kind


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("regex", {"regex": "a", "guided_regex": "a"}),
        ("guided_regex", {"guided_regex": "a", "response_format": {"type": "json_object"}}),
        ("structured_outputs", {"structured_outputs": {"json": {}, "json_object": True}}),
        ("structured_outputs", {"structured_outputs": {"regex": "a", "grammar": LARK}}),
        ("guided_grammar", {"guided_grammar": LARK, "use_beam_search": True}),
        ("bad_words", {"bad_words": ["a"], "use_beam_search": True}),
        ("bad_words", {"bad_words": [" "]}),
        ("bad_words", {"bad_words": ["a"] * 257}),
        ("bad_words", {"bad_words": ["a" * 16_385]}),
        ("truncate_prompt_tokens", {"truncate_prompt_tokens": 0}),
        ("tools", {"tools": [{"type": "function"}]}),
        ("rid", {"rid": "a", "request_id": "b"}),
    ],
)
def test_what_cannot_work_is_named(api, field, fields):
    api.refuses(COMPLETIONS, TEXT | fields, field)


def test_a_bad_word_is_banned_with_and_without_its_space(api, sent):
    banned = sent(COMPLETIONS, TEXT | {"bad_words": [" cat", "cat", "7"]}).params.banned
    # A space before a digit is a token of its own, which gives no other form of the word.
    assert banned == tuple(tuple(api.ids(text)) for text in ("cat", " cat", "7"))
    forced = TEXT | {"allowed_token_ids": [*api.ids(" cat"), *api.ids(" dog")], "bad_words": ["cat"]}
    assert api.choices(**forced)[0]["text"] == " dog" * 4


@BOTH_ROUTES
def test_a_prompt_is_truncated_on_either_side(sent, path, body):
    whole = list(sent(path, body).ids)
    assert sent(path, body | {"truncate_prompt_tokens": 2}).ids == whole[-2:]
    assert sent(path, body | {"truncate_prompt_tokens": 2, "truncation_side": "right"}).ids == whole[:2]
    assert sent(path, body | {"truncate_prompt_tokens": 400}).ids == whole


def test_truncating_makes_room_for_the_output_and_echoes_what_is_left(api):
    long = "cat" + " dog" * 600
    body = {"prompt": [long, "Café"], "max_tokens": 12, "truncate_prompt_tokens": -1}
    cut, whole = api.choices(**body, echo=True, logprobs=0, ignore_eos=True)
    assert cut["text"].startswith(" dog" * 500) and whole["text"].startswith("Café")
    assert len(cut["logprobs"]["tokens"]) == len(cut["logprobs"]["text_offset"]) == 512
    many_ids = {"prompt": [*range(20_000)], "truncate_prompt_tokens": 2, "return_token_ids": True}
    assert api.choices(**many_ids)[0]["prompt_token_ids"] == [19_998, 19_999]


@pytest.mark.parametrize(("path", "body"), [(COMPLETIONS, TEXT | {"prompt": [[5], [6, 7]]}), (CHAT, TALK)])
def test_each_chunk_can_have_the_usage_of_its_choice(api, path, body):
    body = body | {"n": 2, "return_token_ids": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = api.stream(path, body | {"stream_options": options})
    counts, prompts = {}, {}
    for chunk in chunks:
        [choice], usage = chunk["choices"], chunk["usage"]
        counts[choice["index"]] = counts.get(choice["index"], 0) + len(choice.get("token_ids", ()))
        prompts[choice["index"] // 2] = usage["prompt_tokens"]
        assert usage["completion_tokens"] == counts[choice["index"]]
    totals = [last["usage"][key] for key in ("prompt_tokens", "completion_tokens")]
    assert totals == [sum(prompts.values()), sum(counts.values())]


def test_the_stop_reason_is_what_the_request_itself_named(api):
    [end], [cat] = api.service.end_ids(), api.ids(" cat")
    for fields, reason in [
        ({"allowed_token_ids": [cat], "stop": "t c"}, "t c"),
        ({"allowed_token_ids": [cat], "stop_token_ids": [cat]}, cat),
        ({"allowed_token_ids": [cat]}, None),
        ({"allowed_token_ids": [end]}, None),
        ({"allowed_token_ids": [end], "ignore_eos": True, "stop_token_ids": [end]}, end),
    ]:
        assert api.choices(**TEXT, **fields)[0]["stop_reason"] == reason
        assert joined(api.stream(CHAT, TALK | fields))["choices"][0]["stop_reason"] == reason


def test_a_client_names_its_request_and_aborts_it_by_that_name(api, slow_api):
    assert api.ok(CHAT, TALK | {"request_id": "é\r\n"})["id"] == "chatcmpl-é\r\n"
    assert api.ok(COMPLETIONS, TEXT | {"rid": "mine"})["id"] == "mine"
    endless = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "request_id": "mine"}
    score = {"items": [[5] * 8000], "label_token_ids": [5], "rid": "mine"}
    for path, body, name in (COMPLETIONS, endless, "cmpl-mine"), ("/v1/score", score, "mine"):
        with slow_api.open_socket(path, body):
            slow_api.wait_for_requests(1)
            assert slow_api.ok("/abort_request", {"rid": name})["success"]
            slow_api.wait_until_idle()
