"""A real server and worker on GGUF files."""

from tests.support.gguf_files import write_tiny_gguf
from tests.support.hub import running_hub
from tests.support.server import libraries_of, serve


def test_a_quantization_on_the_hub_chats_and_is_updated(tmp_path, monkeypatch):
    write_tiny_gguf(tmp_path / "0")
    other = write_tiny_gguf(tmp_path / "1", kind="Q4_0", seed=1)
    with running_hub(tmp_path / "cache", monkeypatch) as hub:
        commit = hub.push("team/model", tmp_path / "0")
        with serve({"model": "team/model:Q8_0", "replicas": [{"threads": 1, "kv_tokens": 512}]}) as server:

            def reply():
                body = {"messages": [{"role": "user", "content": "the fox"}], "max_tokens": 4, "seed": 1}
                body |= {"logprobs": True, "structured_outputs": {"regex": "[a-z]{20}"}}
                status, reply = server.call("/v1/chat/completions", body)
                assert status == 200, reply
                return reply["system_fingerprint"], reply["choices"]

            def update(name):
                return server.call("/update_weights_from_disk", {"model_path": str(name)})

            first = reply()
            assert server.call("/model_info")[1]["revision"] == commit
            assert "libtorch" not in libraries_of(server.process.pid)
            hub.push("team/model", tmp_path / "1")

            assert update(other)[0] == 200
            second = reply()
            assert second[0] != first[0] and second[1] != first[1]
            other.write_bytes(other.read_bytes()[:-1000])
            status, refusal = update(other)
            assert (status, "is cut off" in str(refusal), reply()) == (400, True, second)
            assert update("team/model:Q8_0")[0] == 200
            assert reply() == first
