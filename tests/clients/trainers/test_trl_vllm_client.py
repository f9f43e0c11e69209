"""How far the client of TRL's own vLLM server mode gets."""

import pytest
from trl.generation import vllm_client


@pytest.fixture
def client(smol, monkeypatch):
    # It insists on vLLM being installed, but calls it only to send weights.
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda *_, **__: True)
    return vllm_client.VLLMClient(base_url=smol.url)


def test_it_generates_and_scores(client):
    chat = client.chat([[{"role": "user", "content": "Hello"}]], n=2, max_tokens=4, temperature=0)
    [prompt] = chat["prompt_ids"]
    client.reset_prefix_cache()
    plain = client.generate([prompt], n=2, max_tokens=4, temperature=0)
    assert plain == chat
    assert [len(ids) for ids in plain["completion_ids"]] == [4, 4]

    scores = client.get_sequence_logprobs(
        [prompt + plain["completion_ids"][0]], [len(prompt)], top_logprobs=2
    )
    assert scores["actual_logprobs"] == plain["logprobs"][:1]
    assert client.get_world_size() == 1


def test_it_cannot_send_weights(client):
    with pytest.raises((KeyError, RuntimeError), match=r"vllm_config|weight.transfer"):
        client.init_communicator()
