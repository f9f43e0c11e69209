import json
import re
from pathlib import Path

import openai
import pytest
from pydantic import BaseModel

from tests.clients.common import KEY, MARIA, MAX_TOKENS, MODEL, PARAMETERS, QUESTION, SENTENCE, TOOL, Person

CHAT = {"model": MODEL, "temperature": 0, "max_completion_tokens": MAX_TOKENS}
RESPONSES = {"model": MODEL, "temperature": 0, "max_output_tokens": MAX_TOKENS}
FUNCTION = TOOL | {"parameters": PARAMETERS}


class Place(BaseModel):
    city: str


STRICT_TOOL = openai.pydantic_function_tool(Place, **TOOL)


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
        yield client


def chat_plain(client, **request):
    return client.chat.completions.create(**CHAT, **request).choices[0]


def chat_streamed(client, **request):
    with client.chat.completions.stream(**CHAT, **request) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        (choice,) = stream.get_final_completion().choices
    assert text == (choice.message.content or "")
    return choice


def chat_parsed(client, **request):
    return client.chat.completions.parse(**CHAT, **request).choices[0]


@pytest.mark.parametrize(
    ("ask", "tool"),
    [
        (chat_plain, {"type": "function", "function": FUNCTION}),
        (chat_streamed, STRICT_TOOL),
        (chat_parsed, STRICT_TOOL),
    ],
    ids=["plain", "stream", "parse"],
)
def test_a_tool_loop_in_chat(client, thermometer, ask, tool):
    messages = [{"role": "user", "content": QUESTION}]
    first = ask(client, messages=messages, tools=[tool])
    assert first.finish_reason == "tool_calls"
    (call,) = first.message.tool_calls
    assert call.function.name == TOOL["name"]
    result = thermometer.get_temperature(**json.loads(call.function.arguments))

    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    second = ask(client, messages=messages, tools=[tool])
    assert second.finish_reason == "stop"
    thermometer.check(second.message.content)


CLOCK = {"name": "get_time", "description": "Get the current time in a city.", "parameters": PARAMETERS}
TWO_TOOLS = [{"type": "function", "function": function} for function in (FUNCTION, CLOCK)]
TWO_CITIES = "What is the temperature in Paris and in Cairo?"


def calls_for(client, question, **request):
    choice = chat_plain(client, messages=[{"role": "user", "content": question}], tools=TWO_TOOLS, **request)
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)["city"]) for call in calls]


def test_a_required_call_is_made_where_the_model_would_make_none(client):
    greeting = "Hello from Paris! Please just say hello."
    assert calls_for(client, greeting) == []
    assert [city for _, city in calls_for(client, greeting, tool_choice="required")] == ["Paris"]


def test_a_named_function_is_called_instead_of_the_fitting_one(client):
    named = {"type": "function", "function": {"name": CLOCK["name"]}}
    assert calls_for(client, QUESTION) == [(TOOL["name"], "Paris")]
    assert calls_for(client, QUESTION, tool_choice=named) == [(CLOCK["name"], "Paris")]


def test_tool_choice_none_gives_text(client):
    messages = [{"role": "user", "content": QUESTION}]
    choice = chat_plain(client, messages=messages, tools=TWO_TOOLS, tool_choice="none")
    assert choice.finish_reason == "stop"
    assert not choice.message.tool_calls
    assert choice.message.content


@pytest.mark.parametrize("ask", [chat_plain, chat_streamed], ids=["plain", "stream"])
def test_parallel_calls_are_each_answered(client, ask):
    readings = {"Paris": "17", "Cairo": "41"}
    messages = [{"role": "user", "content": TWO_CITIES}]
    first = ask(client, messages=messages, tools=[STRICT_TOOL]).message
    cities = {call.id: json.loads(call.function.arguments)["city"] for call in first.tool_calls}
    assert list(cities.values()) == list(readings)

    results = [{"role": "tool", "tool_call_id": id, "content": readings[city]} for id, city in cities.items()]
    answer = ask(client, messages=[*messages, first, *results], tools=[STRICT_TOOL]).message.content
    assert all(reading in answer for reading in readings.values())


def test_parallel_calls_can_be_turned_off(client):
    assert len(calls_for(client, TWO_CITIES)) == 2
    assert calls_for(client, TWO_CITIES, parallel_tool_calls=False) == [(TOOL["name"], "Paris")]


def test_chat_parses_a_schema(client):
    choice = chat_parsed(client, messages=[{"role": "user", "content": SENTENCE}], response_format=Person)
    assert choice.message.parsed == MARIA


def response_plain(client, **request):
    return client.responses.create(**RESPONSES, **request)


def response_streamed(client, **request):
    with client.responses.stream(**RESPONSES, **request) as stream:
        events = list(stream)
        response = stream.get_final_response()

    def joined(kind):
        return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")

    calls = [item for item in response.output if item.type == "function_call"]
    assert joined("output_text") == response.output_text
    assert joined("function_call_arguments") == "".join(call.arguments for call in calls)
    return response


def response_parsed(client, **request):
    return client.responses.parse(**RESPONSES, **request)


@pytest.mark.parametrize(
    ("ask", "tool"),
    [
        (response_plain, {"type": "function", **FUNCTION}),
        (response_streamed, STRICT_TOOL),
        (response_parsed, STRICT_TOOL),
    ],
    ids=["plain", "stream", "parse"],
)
def test_a_tool_loop_in_responses(client, thermometer, ask, tool):
    items = [{"role": "user", "content": QUESTION}]
    (call,) = ask(client, input=items, tools=[tool]).output
    assert (call.type, call.name) == ("function_call", TOOL["name"])
    result = thermometer.get_temperature(**json.loads(call.arguments))

    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": result}]
    second = ask(client, input=items, tools=[tool])
    assert second.status == "completed"
    thermometer.check(second.output_text)


def test_responses_parses_a_schema(client):
    assert response_parsed(client, input=SENTENCE, text_format=Person).output_parsed == MARIA


def test_the_manuals_tool_loop(url, capsys):
    manual = (Path(__file__).parents[2] / "docs/chat.md").read_text()
    program = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    exec(program.replace("http://localhost:8000", url).replace('api_key="-"', f"api_key={KEY!r}"), {})
    assert re.search(r"Oslo.*\b9", capsys.readouterr().out)
