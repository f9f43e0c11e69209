import anthropic
import pytest

from tests.clients.common import KEY, MAX_TOKENS, MODEL, PARAMETERS, QUESTION, TOOL

REQUEST = {"model": MODEL, "tools": [TOOL | {"input_schema": PARAMETERS}]}
SETTINGS = {"max_tokens": MAX_TOKENS, "extra_body": {"temperature": 0}}  # the SDK has no such argument
ASKED = {"role": "user", "content": QUESTION}


@pytest.fixture
def client(url):
    with anthropic.Anthropic(base_url=url, api_key=KEY) as client:
        yield client


def plain(client, messages):
    return client.messages.create(**REQUEST, **SETTINGS, messages=messages)


def streamed(client, messages):
    with client.messages.stream(**REQUEST, **SETTINGS, messages=messages) as stream:
        text = "".join(stream.text_stream)
        message = stream.get_final_message()
    assert text == "".join(block.text for block in message.content if block.type == "text")
    return message


@pytest.mark.parametrize("ask", [plain, streamed])
def test_a_tool_loop_whose_prompts_are_counted_beforehand(client, thermometer, ask):
    first = ask(client, [ASKED])
    assert first.stop_reason == "tool_use"
    (call,) = first.content
    assert call.name == TOOL["name"]
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": thermometer.get_temperature(**call.input),
    }

    messages = [ASKED, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    counted = client.messages.count_tokens(**REQUEST, messages=messages).input_tokens
    second = ask(client, messages)
    assert second.stop_reason == "end_turn"
    thermometer.check(second.content[0].text)
    assert counted == second.usage.input_tokens + (second.usage.cache_read_input_tokens or 0)


def test_the_key_may_travel_as_x_api_key(client):
    """This release of the SDK sends a bearer token by itself."""

    def count(key):
        headers = {"x-api-key": key, "Authorization": anthropic.omit}
        return client.messages.with_raw_response.count_tokens(
            **REQUEST, messages=[ASKED], extra_headers=headers
        )

    reply = count(KEY)
    assert "authorization" not in reply.http_request.headers
    assert reply.parse().input_tokens > 0
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        count("another")
    assert refusal.value.body["error"]["type"] == "authentication_error"
