import json
import random
import re
from functools import cache

import jsonschema
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_parsing import ResponseParser

from logitline.core.formats import Calls, Tool, find_format
from logitline.errors import RequestError
from logitline_worker.sampling.grammars.compiler import Compiler

# Of a chat template, only the markup matters.
TEMPLATES = {
    "hermes": '<|im_start|> enable_thinking <think></think> <tool_call>{\\"name\\", \\"arguments\\"}',
    "qwen_xml": "<|im_start|> <think></think> <tool_call><function=f><parameter=a>",
    "granite3": "<|start_of_role|> <|tool_call|>",
    "phi4_mini": "<|assistant|> <|tool|><|/tool|>",
    "llama3": '<|start_header_id|> {"name": f, "parameters": {}}',
    "mistral_list": "[/INST] [TOOL_CALLS]",
    "mistral": "[/INST] [THINK] [TOOL_CALLS]f[ARGS]",
    "olmo3": "<|im_start|> <functions> <function_calls>",
    "gemma4": "<|turn> <|tool_call>",
    "harmony": "<|start|> <|channel|> <|message|>",
    "think": "<\uff5cAssistant\uff5c> </think>",
}
WITH_CALLS = [name for name in TEMPLATES if name != "think"]
ONE_CALL_ONLY = ("llama3", "harmony")
ALWAYS_SPECIAL = [
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
]
TAGS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|/tool_call|>"),
    *("<function_calls>", "</function_calls>"),
]
WORDS = ["\n</parameter>\n", '"}', '{"', '": ', '{"name": "', "null", "None", "True", "12"]
WALKS = 12

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean"},
        "note": {"type": ["string", "null"]},
        "place": {"$ref": "#/$defs/Place"},
        "unit": {"anyOf": [{"enum": ["C", "none", 'a"b']}, {"type": "null"}], "default": None},
    },
    "required": ["city"],
    "$defs": {
        "Place": {
            "type": "object",
            "properties": {
                "near": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "maxItems": 2},
                "zip": {"type": "string", "pattern": r"^\d{2}/[a-c]$"},
            },
            "required": ["zip"],
        }
    },
}
TAGGED = [
    {"properties": {"kind": {"const": kind}, "n": {"type": "boolean"}}, "type": "object"} for kind in "xy"
]
ODD = {
    "type": "object",
    "properties": {
        "$ref": {"type": "string", "minLength": 2, "maxLength": 3},
        "a-b/é": {"type": ["boolean", "integer"], "minimum": 0, "maximum": 2},
        "again": {"$ref": "#/properties/$ref"},
        "day": {"type": "string", "format": "date"},
        "either": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"const": 1}, "minItems": 1}]},
        "fixed": {"const": {"a b": [1, "x", None]}},
        "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
        "pair": {"type": "array", "prefixItems": [{"type": "null"}, {"enum": [1, 2.5]}], "items": False},
        "tagged": {"oneOf": TAGGED},
    },
    "required": ["again"],
    "additionalProperties": False,
}
TOOLS = (
    Tool("weather", WEATHER),
    Tool("weather.odd-1", ODD),
    Tool("now", {"type": "object", "properties": {}, "additionalProperties": False}),
    Tool("free", None),
)
ANSWER = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
ANSWER_GRAMMAR = ("json_schema", json.dumps(ANSWER | {"additionalProperties": False}))

ARGUMENTS = {"city": " 12\n", "days": 3, "exact": True, "note": None, "place": {"zip": "12/a"}}
AS_JSON = json.dumps(ARGUMENTS)
OBJECTS = f'{{"name": "weather", "arguments": {AS_JSON}}}', '{"name": "now", "arguments": {}}'
SAMPLES = {
    "hermes": "<think>\nHm.\n</think>\n\nSo.\n"
    + "\n".join(f"<tool_call>\n{o}\n</tool_call>" for o in OBJECTS),
    "qwen_xml": "<think>\nHm.\n</think>\n\nSo.\n\n<tool_call>\n<function=weather>\n"
    "<parameter=city>\n 12\n\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "<parameter=exact>\nTrue\n</parameter>\n<parameter=note>\nNone\n</parameter>\n"
    '<parameter=place>\n{"zip": "12/a"}\n</parameter>\n</function>\n</tool_call>\n'
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "granite3": f"So.<|tool_call|>[{', '.join(OBJECTS)}]",
    "phi4_mini": f"So.<|tool_call|>[{', '.join(OBJECTS)}]<|/tool_call|>",
    "llama3": f'So.<|python_tag|>{{"name": "weather", "parameters": {AS_JSON}}}',
    "mistral_list": f'So.[TOOL_CALLS] [{OBJECTS[0][:-1]}, "id": "abcDEF123"}}, {OBJECTS[1]}]',
    "mistral": f"[THINK]Hm.[/THINK]So.[TOOL_CALLS]weather[ARGS]{AS_JSON}"
    f"[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{{}}",
    "olmo3": 'So.<function_calls>weather(city=" 12\\n", days=3, exact=true, note=null, '
    'place={"zip": "12/a"})\n'
    "now()</function_calls>",
    "gemma4": '<|channel>thought\nHm.\n<channel|>So.<|tool_call>call:weather{city:<|"|> 12\n<|"|>,days:3,'
    'exact:true,note:null,place:{zip:<|"|>12/a<|"|>}}<tool_call|><|tool_call>call:now{}<tool_call|>',
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So."
    "<|end|><|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
    + AS_JSON,
}


class Model:
    """Its tags are `special`, `control` tokens that are also text, or only `text`."""

    def __init__(self, tags):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = tokenizer = Tokenizer(models.BPE({c: token for token, c in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<eos>", *ALWAYS_SPECIAL])
        tokenizer.add_tokens([AddedToken(tag, special=tags == "special") for tag in TAGS])
        tokenizer.add_tokens(WORDS)
        controls = ALWAYS_SPECIAL + (TAGS if tags != "text" else [])
        self.control_ids = {name: tokenizer.token_to_id(name) for name in controls}
        self.size = tokenizer.get_vocab_size()
        self.compiler = Compiler(tokenizer.to_str(), self.size, [tokenizer.token_to_id("<eos>")])
        # Markup and closing characters, so that a walk gets somewhere.
        closing = {token for text in '"}])>=:,\n' for token in tokenizer.encode(text).ids}
        self.weights = [40 if token in closing or token >= 256 else 1 for token in range(self.size)]
        self.weights[-len(WORDS) :] = [100, 100, *[10] * (len(WORDS) - 2)]

    def format(self, name):
        return find_format(TEMPLATES[name], None, None, self.control_ids)

    def accepts(self, grammar, text):
        matcher, stand_ins = self.compiler.compile(*grammar)
        for token in self.tokenizer.encode(text).ids:
            if token not in (allowed := self._allowed(matcher, stand_ins)):
                return False
            assert matcher.consume_token(allowed[token]), matcher.get_error()
        return matcher.is_accepting()

    def walks(self, grammar, count):
        start, stand_ins = self.compiler.compile(*grammar)
        for seed in range(count):
            matcher, draw, ids = start.deep_copy(), random.Random(seed), []
            while not (matcher.is_accepting() and draw.random() < 0.1):
                if not (allowed := self._allowed(matcher, stand_ins)):
                    assert matcher.is_accepting(), self.tokenizer.decode(ids, skip_special_tokens=False)
                    break
                ids += draw.choices(list(allowed), [self.weights[token] for token in allowed])
                assert matcher.consume_token(allowed[ids[-1]]), matcher.get_error()
            yield self.tokenizer.decode(ids, skip_special_tokens=False)

    def _allowed(self, matcher, stand_ins):
        """The id that the matcher takes, for each of the model's."""
        mask = matcher.compute_logit_bias()
        taken = ((token, stand_ins.get(token, token)) for token in range(self.size))
        return {token: taken_as for token, taken_as in taken if mask[taken_as]}


model_with = cache(Model)


@pytest.fixture
def model():
    return model_with("control")


def parsed(form, text, written="", tools=TOOLS):
    """The reasoning, the text and the calls, which are the same whether it comes whole or in pieces."""
    offered = [{"type": "function", "function": {"name": t.name, "parameters": t.parameters}} for t in tools]
    pieces = re.findall("|".join(map(re.escape, ALWAYS_SPECIAL)) + "|.", text, re.DOTALL)
    messages = []
    for chunks in ([text], pieces):
        parser = ResponseParser(form.template, prefix="", tools=form.parser_tools(offered))
        for chunk in (written, *chunks):
            parser.feed(chunk)
        messages.append(parser.finalize()[0])
    message = messages[0]
    assert message == messages[1]
    regions = message.get(form.calls_field, [])
    calls = [call["function"] for each in regions for call in (each if isinstance(each, list) else [each])]
    pairs = [(call["name"], call["arguments"]) for call in calls]
    return message.get(form.reasoning_field, ""), message.get("content", "").strip(), pairs


def check_calls(calls, tools=TOOLS):
    schemas = {tool.name: tool.parameters or {"type": "object"} for tool in tools}
    for name, arguments in calls:
        validator = jsonschema.Draft202012Validator
        validator(schemas[name], format_checker=validator.FORMAT_CHECKER).validate(arguments)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_format_is_recognised_or_named(name):
    assert find_format(TEMPLATES[name], None, None, {}).name == name
    assert find_format("<|im_start|>", {"fields": {}}, name, {}).name == name


def test_a_template_without_tools_or_reasoning_has_no_format():
    assert find_format("<|im_start|>{{ message.content }}<|im_end|>", None, None, {}) is None


@pytest.mark.parametrize("tags", ["special", "control", "text"])
@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_sample_is_read_and_allowed(name, tags):
    model = model_with(tags)
    form, sample = model.format(name), SAMPLES[name]
    calls = [("weather", ARGUMENTS), ("now", {})][: 1 if name in ONE_CALL_ONLY else 2]
    assert parsed(form, sample) == ("Hm." if form.reasoning_field else "", "So.", calls)
    assert model.accepts(form.grammar("", None, Calls(TOOLS, False, True)), sample)
    assert not model.accepts(form.grammar("", None, Calls(TOOLS, True, True)), sample)
    assert model.accepts(form.grammar("", None, Calls(TOOLS, False, False)), sample) == (len(calls) == 1)
    assert not model.accepts(
        form.grammar("", None, Calls(TOOLS, False, True)), sample.replace("12/a", "12/d")
    )


@pytest.mark.parametrize("name", WITH_CALLS)
@pytest.mark.parametrize(("tags", "parallel"), [("control", True), ("text", False)])
def test_required_calls_are_valid(name, tags, parallel):
    model = model_with(tags)
    form, names = model.format(name), set()
    for text in model.walks(form.grammar("", None, Calls(TOOLS, True, parallel)), WALKS):
        _, content, calls = parsed(form, text)
        assert not content and calls and (parallel or len(calls) == 1), text
        check_calls(calls)
        names.update(name for name, _ in calls)
    assert len(names) > 1


@pytest.mark.parametrize("name", WITH_CALLS)
@pytest.mark.parametrize("tags", ["control", "text"])
def test_a_call_in_free_text_is_valid(name, tags):
    model = model_with(tags)
    form = model.format(name)
    grammar = form.grammar("", None, Calls(TOOLS[:3], False, True))
    replies = [parsed(form, text) for text in model.walks(grammar, WALKS)]
    check_calls(call for _, _, calls in replies for call in calls)
    assert {bool(calls) for _, _, calls in replies} == {True, False}


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_reply_is_the_answer_or_calls(model, name):
    form = model.format(name)
    grammar = form.grammar("", ANSWER_GRAMMAR, Calls(TOOLS[:3], False, False))
    replies = [parsed(form, text) for text in model.walks(grammar, WALKS)]
    for _, content, calls in replies:
        assert bool(content) != bool(calls)
        check_calls(calls)
        if content:
            jsonschema.validate(json.loads(content), ANSWER)
    assert {bool(calls) for _, _, calls in replies} == {True, False}


@pytest.mark.parametrize("name", WITH_CALLS)
def test_the_arguments_may_be_a_model_that_holds_itself(model, name):
    form, tools = model.format(name), (Tool("f", {"$defs": WEATHER["$defs"], "$ref": "#/$defs/Place"}),)
    for text in model.walks(form.grammar("", None, Calls(tools, True, False)), 3):
        [call] = parsed(form, text, tools=tools)[2]
        check_calls([call], tools)


def test_llama_may_begin_an_answer_or_a_call_with_a_brace(model):
    form = model.format("llama3")
    call = f'{{"name": "weather", "parameters": {AS_JSON}}}'
    either = form.grammar("", ANSWER_GRAMMAR, Calls(TOOLS, False, True))
    assert model.accepts(either, call) and model.accepts(either, '{"ok": true}')
    free = form.grammar("", None, Calls(TOOLS, False, True))
    assert model.accepts(free, call) and not model.accepts(free, call.replace("weather", "other"))
    for text in ('{"name": "Ada"}', f"Write {call}"):
        assert model.accepts(free, text) and parsed(form, text) == ("", text, [])


@pytest.mark.parametrize("tags", ["special", "control", "text"])
@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("think", ""),
        ("think", "<think>\n"),
        ("hermes", "<think>So far"),
        ("mistral", ""),
        ("gemma4", "<|channel>thought\n"),
        ("harmony", ""),
        ("harmony", "<|channel|>analysis<|message|>So far"),
        ("harmony", "<|channel|>analysis<|message|>Done.<|end|>"),
    ],
)
def test_an_answer_starts_after_the_reasoning(name, written, tags):
    model = model_with(tags)
    form = model.format(name)
    replies = [
        parsed(form, t, written) for t in model.walks(form.grammar(written, ("regex", "[ab]c"), None), 12)
    ]
    assert {content for _, content, _ in replies} == {"ac", "bc"}
    assert any(reasoning for reasoning, _, _ in replies)
    lead = form.answer_lead(written)
    assert parsed(form, "Yes", written + lead)[1] == "Yes"
    assert form.answer_lead(written + lead) == ""
    assert form.grammar(written + lead, ANSWER_GRAMMAR, None) == ANSWER_GRAMMAR


def test_a_lead_is_what_the_chat_template_writes(model):
    assert model.format("hermes").answer_lead("") == "<think>\n\n</think>\n\n"
    assert model.format("qwen_xml").answer_lead("<think>\n") == "\n</think>\n\n"
    assert model.format("harmony").answer_lead("") == "<|channel|>final<|message|>"
    assert model.format("gemma4").answer_lead("") == model.format("llama3").answer_lead("") == ""


def test_without_reasoning_or_calls_the_answer_is_not_wrapped(model):
    assert model.format("llama3").grammar("", ANSWER_GRAMMAR, None) == ANSWER_GRAMMAR
    assert model.format("hermes").grammar("The answer is", ANSWER_GRAMMAR, None) == ANSWER_GRAMMAR


def test_call_ids(model):
    assert model.format("hermes").call_id("0123456789abcdef" * 4) == "call_0123456789abcdef01234567"
    assert model.format("mistral_list").call_id("0123456789abcdef" * 4) == "012345678"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", "Use <think> tags.", ("", "Use <think> tags.", [])),
        ("hermes", f"<tool_call>{OBJECTS[1]}</tool_call> Done.", ("", "Done.", [("now", {})])),
        (
            "hermes",
            '<tool_call>\n{"name": "free", "arguments": {"a": "\\"<tool_call>{}</tool_call>"}}\n</tool_call>',
            ("", "", [("free", {"a": '"<tool_call>{}</tool_call>'})]),
        ),
        ("granite3", f"<tool_call>[{OBJECTS[1]}]", ("", "", [("now", {})])),
        ("olmo3", "f()\ng()", ("", "f()\ng()", [])),
        (
            "olmo3",
            "<function_calls>free(a='1', b=False, c=None, d=\"it's ) 'x'\")</function_calls>f()\ng()",
            ("", "f()\ng()", [("free", {"a": "1", "b": False, "c": None, "d": "it's ) 'x'"})]),
        ),
        (
            "harmony",
            " to=functions.now<|channel|>commentary json<|message|>{}<|call|>",
            ("", "", [("now", {})]),
        ),
    ],
)
def test_other_spellings_are_read(model, name, text, expected):
    assert parsed(model.format(name), text) == expected


def test_granite_marks_its_answer_after_reasoning():
    form = find_format(TEMPLATES["granite3"] + "<think></think> <response></response>", None, None, {})
    assert parsed(form, "<think>Hm.</think><response>Yes.</response>") == ("Hm.", "Yes.", [])


@pytest.mark.parametrize(
    ("template", "prompt", "reasoning"),
    [
        (TEMPLATES["hermes"], "<|im_start|>assistant\nOld<|im_start|>assistant\n<think>\n", "Hm."),
        (TEMPLATES["gemma4"], "<|turn>model\n<|tool_call>call:f{}<tool_call|><tool_response|>", None),
        ("</think>", "User: <think> is a tag. Bot:<think>\n", "Hm."),
        ("</think>", "<think> is a tag. Bot:", None),
    ],
)
def test_only_the_last_message_of_a_prompt_is_read(template, prompt, reasoning):
    form = find_format(template, None, None, {})
    parser = ResponseParser(form.template, prefix=prompt)
    parser.feed("Hm.")
    expected = {"reasoning_content": reasoning} if reasoning else {"content": "Hm."}
    assert parser.finalize()[0] == {"role": "assistant"} | expected


def test_a_name_in_json_may_be_any_text(model):
    tools = (Tool('a"b\\ /é\n%x', TOOLS[2].parameters),)
    form = model.format("granite3")
    [text] = model.walks(form.grammar("", None, Calls(tools, True, False)), 1)
    assert parsed(form, text, tools=tools)[2] == [(tools[0].name, {})]


def with_argument(schema, key="a", **definitions):
    return Tool("f", {"type": "object", "properties": {key: schema}, "$defs": definitions})


DOUBLING = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}


@pytest.mark.parametrize(
    ("name", "tool", "why"),
    [
        ("think", TOOLS[0], "has none"),
        ("mistral", Tool("a[ARGS]", None), "its name"),
        ("hermes", Tool("f", {"type": "string"}), "not of the type `object`"),
        ("qwen_xml", with_argument({}, "a>b"), "fits into a tag"),
        ("olmo3", with_argument({}, "a=b"), "keyword"),
        ("qwen_xml", with_argument({"type": "string", "format": "duration"}), "duration"),
        ("qwen_xml", with_argument({"oneOf": [{"type": "string"}, {"const": "a"}]}), "use `anyOf`"),
        ("gemma4", with_argument({"type": "array", "uniqueItems": True}), "uniqueItems"),
        ("gemma4", with_argument({"type": "string", "not": {"const": ""}}), "`not`"),
        ("gemma4", with_argument({"allOf": [{"maxLength": 1}, {"maxLength": 2}]}), "maxLength"),
        ("gemma4", with_argument({"$ref": "#/$defs/a"}, a={"$ref": "#/$defs/a"}), "defined by itself"),
        ("gemma4", with_argument({"$ref": "#/$defs/d0"}, **DOUBLING), "too many"),
        ("gemma4", with_argument({"$ref": "#/$defs/absent"}), "not a valid"),
        ("olmo3", Tool("f", {"properties": 3}), "not a valid"),
    ],
)
def test_what_cannot_be_enforced_is_refused(model, name, tool, why):
    form = model.format(name)
    with pytest.raises(RequestError, match=why) as refusal:
        form.grammar("", None, Calls((tool,), True, True))
    assert refusal.value.param == "tools"
    assert len(form.parser_tools([{"function": {"name": tool.name, "parameters": tool.parameters}}])) == 1


def test_a_call_that_the_prompt_has_begun_is_refused(model):
    with pytest.raises(RequestError, match="has begun"):
        model.format("hermes").grammar("<tool_call>\n{", None, Calls(TOOLS, True, True))


def foreign(**calls):
    function = {"name": "{content.tool}", "arguments": "{content.input}"}
    field = {"open": "<|tool_call>", "close_pattern": r"<tool_call\|>\s*", "content": "json", "repeats": True}
    fields = {
        "content": {"repeats": True, "join": ""},
        "thinking": {"open": "[THINK]", "close": "[/THINK]"},
        "tool_calls": field | {"transform": {"type": "function", "function": function}} | calls,
    }
    return {"start_anchor": "Bot:", "fields": fields}


def test_a_grammar_is_derived_from_a_foreign_template(model, tmp_path):
    (path := tmp_path / "response.json").write_text(json.dumps(foreign()))
    form = find_format("", {"fields": {}}, str(path), model.control_ids)
    assert (form.template, form.reasoning_field) == (foreign(), "thinking")
    replies = [parsed(form, t) for t in model.walks(form.grammar("", None, Calls(TOOLS, True, True)), WALKS)]
    check_calls(call for _, _, calls in replies for call in calls)
    assert all(calls for _, _, calls in replies) and any(reasoning for reasoning, _, _ in replies)


def test_a_foreign_template_gets_the_grammar_of_its_chat_template(model):
    own, calls = foreign(content="kv-lines"), Calls(TOOLS, True, True)
    form = find_format(TEMPLATES["mistral"], own, None, model.control_ids)
    assert form.template == own and len(form.call_id("0" * 64)) == 9
    assert form.grammar("", None, calls) == model.format("mistral").grammar("", None, calls)
    with pytest.raises(RequestError, match="no grammar is known"):
        find_format("", own, None, {}).grammar("", None, calls)


@pytest.mark.parametrize(
    ("text", "why"), [(None, "neither a format .*hermes"), ("{", "not JSON"), ("{}", "fields")]
)
def test_a_bad_name_or_file_is_explained(tmp_path, text, why):
    path = tmp_path / "response.json"
    if text:
        path.write_text(text)
    with pytest.raises(ValueError, match=why):
        find_format("", None, str(path), {})
