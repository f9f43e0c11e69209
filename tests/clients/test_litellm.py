import json

import litellm
import pytest

from tests.clients.common import KEY, MAX_TOKENS, MODEL, PARAMETERS, QUESTION, TOOL

TOOLS = [{"type": "function", "function": TOOL | {"parameters": PARAMETERS}}]


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])
@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("hosted_vllm", "/v1"), ("anthropic", "")])
def test_a_tool_loop(url, thermometer, provider, path, stream):
    def ask(messages):
        reply = litellm.completion(
            f"{provider}/{MODEL}",
            messages,
            api_base=url + path,
            api_key=KEY,
            temperature=0,
            max_tokens=MAX_TOKENS,
            tools=TOOLS,
            stream=stream,
        )
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    messages = [{"role": "user", "content": QUESTION}]
    first = ask(messages)
    (call,) = first.tool_calls
    assert call.function.name == TOOL["name"]
    result = thermometer.get_temperature(**json.loads(call.function.arguments))

    messages += [first, {"role": "tool", "tool_call_id": call.id, "name": TOOL["name"], "content": result}]
    thermometer.check(ask(messages).content)
