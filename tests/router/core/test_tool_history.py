import json

import pytest

from logitline.core.tokenizer import load_tokenizer
from logitline.errors import RequestError, StartupError
from tests.support.agent import ASK, TEMPLATE, TOOLS, write_agent_model

CALLS = "{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"


def history(*cities):
    functions = ({"name": "weather", "arguments": {"city": city}} for city in cities)
    calls = [{"id": "call_1", "type": "function", "function": function} for function in functions]
    result = {"role": "tool", "content": "9", "tool_call_id": "call_1"}
    return [*ASK, {"role": "assistant", "content": "", "tool_calls": calls}, result]


def test_calls_that_a_template_would_drop_are_written_as_the_model_writes_them(tmp_path):
    template = (
        TEMPLATE.replace(CALLS, "").replace("if tools", "if xml_tools").replace("in tools", "in xml_tools")
    )
    tokenizer = load_tokenizer(write_agent_model(tmp_path, template))
    text = tokenizer.render_chat(history("</tool_call>"), tools=TOOLS, marked=True)
    ids = tokenizer.encoder(marked=True).encode(text)
    assert json.dumps(TOOLS[0]) in tokenizer.decode(ids)
    written = '<tool_call>\n{"name": "weather", "arguments": {"city": "</tool_call>"}}\n</tool_call>'
    assert written in tokenizer.decode(ids)
    assert ids.count(tokenizer.control.ids["</tool_call>"]) == 2  # the other is in the instructions


def test_a_second_call_that_a_template_would_drop_is_refused(tmp_path):
    template = TEMPLATE.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")
    tokenizer = load_tokenizer(write_agent_model(tmp_path, template))
    assert "Rome" in tokenizer.render_chat(history("Rome"))
    with pytest.raises(RequestError, match="only one call"):
        tokenizer.render_chat(history("Rome", "Oslo"))


def test_another_servers_ids_get_the_length_that_a_template_demands(tmp_path):
    template = TEMPLATE.replace(
        CALLS, "{% for c in m.tool_calls %}{{ c.function.name }} #{{ c.id }}#{% endfor %}"
    )
    template = template.replace("{{ m.content }}", "{% if m.tool_call_id %}#{{ m.tool_call_id }}#{% endif %}")
    tokenizer = load_tokenizer(write_agent_model(tmp_path, template), response_template="mistral")
    of_call, of_result = tokenizer.render_chat(history("Rome")).split("#")[1::2]
    assert (of_call, len(of_call)) == (of_result, 9)


def test_a_template_for_tools_alone_is_used_for_them(tmp_path):
    write_agent_model(tmp_path, "plain")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATE)
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.render_chat(ASK) == "plain"
    assert "Rome" in tokenizer.render_chat(history("Rome"), tools=TOOLS)
    assert tokenizer.regions.format.name == "hermes"


def test_a_response_template_that_is_no_file_stops_the_start(tmp_path):
    with pytest.raises(StartupError, match="hermes"):
        load_tokenizer(write_agent_model(tmp_path), response_template="hermez")
