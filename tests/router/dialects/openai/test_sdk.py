import openai
import pytest

from tests.support.api import HELLO

# The SDK marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture
def client(api):
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key="-", max_retries=0) as client:
        yield client


def test_the_stream_helper_adds_up_to_the_plain_reply(client):
    options = {"messages": HELLO, "n": 3, "seed": 1, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    options |= {"model": client.models.list().data[0].id, "stop": ["e"]}
    plain = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()

    def essentials(reply):
        choices = [
            (c.index, c.message.role, c.message.content, c.finish_reason, c.logprobs.content)
            for c in reply.choices
        ]
        return choices, reply.usage.total_tokens, reply.system_fingerprint

    assert essentials(streamed) == essentials(plain)


def test_a_reply_can_be_sent_back_as_history(client):
    first = client.chat.completions.create(model=None, messages=HELLO, max_tokens=2)
    history = [*HELLO, first.choices[0].message.model_dump(), *HELLO]
    second = client.chat.completions.create(model=None, messages=history, max_tokens=2)
    assert second.usage.prompt_tokens > first.usage.total_tokens


def test_a_streamed_echo_without_output_scores_the_prompt(client):
    [chunk] = client.completions.create(
        model=None, prompt="a b c", echo=True, logprobs=1, max_tokens=0, stream=True
    )
    [choice] = chunk.choices
    assert (choice.text, len(choice.logprobs.token_logprobs), choice.finish_reason) == ("a b c", 3, "length")


def test_an_error_keeps_its_code(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model=None, prompt="a", max_tokens=600)
    assert caught.value.code == "context_length_exceeded"
