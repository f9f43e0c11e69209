"""A real server and worker, on a hub whose `main` moves."""

import json
import os
import signal

from tests.support.hub import running_hub
from tests.support.server import serve, wait_for
from tests.support.tiny_model import VOCABULARY, write_tiny_model


def test_the_router_and_all_its_workers_stay_on_one_commit(tmp_path, monkeypatch):
    old, new = (write_tiny_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    words = write_tiny_model(tmp_path / "words")
    (words / "added_tokens.json").write_text(json.dumps({"<late>": VOCABULARY}))  # more than the model has
    for folder in old, new:
        (folder / "tokenizer.json").unlink()
    with running_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push("team/model", new)
        commit = hub.push("team/model", old, branch="stable")
        hub.push("team/words", words)
        config = {"model": "team/model", "replicas": [{"threads": 1, "kv_tokens": 512}]}
        with serve(config, "--revision", "stable", "--tokenizer", "team/words") as server:

            def reply():
                body = {"prompt": "the", "max_tokens": 4, "seed": 1, "logprobs": 0}
                body["structured_outputs"] = {"regex": "[a-z]{20}"}
                status, reply = server.call("/v1/completions", body)
                assert status == 200, reply
                return reply["system_fingerprint"], reply["choices"]

            def update(name):
                status, reply = server.call("/update_weights_from_disk", {"model_path": name})
                assert status == 200, reply

            info, first = server.call("/model_info")[1], reply()
            assert (info["revision"], info["tokenizer_path"]) == (commit, "team/words")
            hub.push("team/model", new, branch="stable")
            hub.push("team/words", new)

            server.write_config(config | {"limits": {"max_n": 3}})
            server.wait_for_log("Reloaded the config")
            [replica] = server.serving()
            os.kill(replica["pid"], signal.SIGKILL)
            wait_for(lambda: [each for each in server.serving() if each["pid"] != replica["pid"]], 120)
            assert reply() == first

            update("team/model@stable")
            assert reply()[0] != first[0]
            update("team/model")
            assert reply() == first
