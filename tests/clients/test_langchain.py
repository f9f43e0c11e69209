import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from tests.clients.common import KEY, MARIA, MAX_TOKENS, MODEL, QUESTION, SENTENCE, Person


@pytest.fixture
def model(url):
    return ChatOpenAI(model=MODEL, base_url=f"{url}/v1", api_key=KEY, temperature=0, max_tokens=MAX_TOKENS)


def test_an_agent_uses_its_tool(model, thermometer):
    state = create_agent(model, [thermometer.get_temperature]).invoke({"messages": [("user", QUESTION)]})
    thermometer.check(state["messages"][-1].text)


def test_an_agent_streams_with_its_tool(model, thermometer):
    agent = create_agent(model, [thermometer.get_temperature])
    stream = agent.stream({"messages": [("user", QUESTION)]}, stream_mode="messages")
    thermometer.check("".join(chunk.text for chunk, _ in stream if chunk.type == "AIMessageChunk"))


def test_structured_output(model):
    assert model.with_structured_output(Person).invoke(SENTENCE) == MARIA
