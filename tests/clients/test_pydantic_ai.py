import pytest
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.clients.common import KEY, MARIA, MAX_TOKENS, MODEL, QUESTION, SENTENCE, Person


@pytest.fixture(params=[OpenAIChatModel, OpenAIResponsesModel])
def model(request, url):
    provider = OpenAIProvider(base_url=f"{url}/v1", api_key=KEY)
    return request.param(MODEL, provider=provider, settings={"temperature": 0, "max_tokens": MAX_TOKENS})


def test_an_agent_uses_its_tool(model, thermometer):
    thermometer.check(Agent(model, tools=[thermometer.get_temperature]).run_sync(QUESTION).output)


def test_an_agent_streams_with_its_tool(model, thermometer):
    agent = Agent(model, tools=[thermometer.get_temperature])
    thermometer.check(agent.run_stream_sync(QUESTION).get_output())


def test_an_agent_gives_structured_output(model):
    assert Agent(model, output_type=Person).run_sync(SENTENCE).output == MARIA
