"""What the server says about itself, its names, and the checkpoint's sampling defaults."""

import json
import urllib.error
import urllib.request
from importlib.metadata import version

import pytest

from logitline.api import information
from logitline.config import ReplicaGroup
from logitline.errors import StartupError
from tests.release.checkpoints import VOCABULARY, write_checkpoint
from tests.support.api import CHAT, COMPLETIONS, HELLO, running_api
from tests.support.server import fake_engines

SAVED = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": None, "repetition_penalty": 1.25}


def test_a_reply_names_the_model_as_it_was_asked_for(api):
    with api.configured(served_model_name=("first", "org/second")):
        cards = api.ok("/v1/models")["data"]
        assert [card["id"] for card in cards] == ["first", "org/second"]
        assert api.ok("/v1/models/org/second") == api.ok("/v1/models/org%2Fsecond") == cards[1]
        assert api.error("/v1/models/third", status=404)["code"] == "model_not_found"
        for asked, named in ("org/second", "org/second"), (None, "first"), (cards[0]["root"], "first"):
            assert api.ok(COMPLETIONS, {"prompt": "a", "model": asked})["model"] == named
            assert (
                api.ok("/v1/score", {"items": ["a"], "label_token_ids": [5], "model": asked})["model"]
                == named
            )


def test_a_page_on_another_site_cannot_read_a_models_card(api):
    url = f"{api.url}/v1/models/{api.service.model_name}"
    with pytest.raises(urllib.error.HTTPError, match="403") as caught:
        urllib.request.urlopen(urllib.request.Request(url, headers={"Sec-Fetch-Site": "cross-site"}))
    caught.value.close()


def test_the_tokenizers_end_token_is_the_models(api):
    info = api.ok("/tokenizer_info")
    assert tuple(api.ids(info["eos_token"])) == api.service.end_ids()
    assert "<|im_start|>" in info["chat_template"] and info["model_max_length"] == 512
    assert info["all_special_tokens"][:3] == ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def test_the_world_has_every_rank_of_every_replica(api):
    with api.configured(replicas=(ReplicaGroup(tensor_parallel=2),)):
        assert api.ok("/server_info")["tp_size"] == 2
        assert api.ok("/get_world_size") == api.ok("/get_world_size?include_dp=false") == {"world_size": 2}


def test_the_server_describes_itself_without_its_keys(api):
    assert api.ok("/version") == {"version": version("logitline")}
    with api.configured(api_key="secret-a", admin_key="secret-b", worker_key="secret-c"):
        info = api.ok("/server_info", key="secret-a")
        assert info == api.ok("/get_server_info", key="secret-a")
        assert api.send("/server_info").status == 401
    assert (info["context_length"], info["dp_size"]) == (512, 1) and "secret" not in json.dumps(info)


def test_health_generate_needs_a_token_to_come(api, monkeypatch):
    assert api.ok("/health_generate") == {"status": "ok"}
    monkeypatch.setattr(information, "_PROBE_SECONDS", 0.01)
    api.ok("/pause_generation", {})
    try:
        assert api.error("/health_generate", status=503)["code"] == "unavailable"
        api.wait_for_requests(0)
    finally:
        api.ok("/continue_generation", {})


def test_a_404_names_its_path_but_not_its_query(api):
    message = api.error("/v1/embeddings?key=secret", {}, status=404)["message"]
    assert "POST '/v1/embeddings'" in message and "secret" not in message


def test_the_checkpoints_defaults_fill_in_only_what_a_request_leaves_out(tmp_path, monkeypatch):
    write_checkpoint(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(SAVED))
    with running_api(fake_engines("--vocab", VOCABULARY), model=str(tmp_path)) as api:
        requests, start = [], api.service.start
        monkeypatch.setattr(api.service, "start", lambda request: requests.append(request) or start(request))

        def used(path, **body):
            api.ok(path, body)
            return [getattr(requests[-1].begins[0].params, name) for name in SAVED]

        neutral, saved = [1, 0, 1, 0, 1], [0.5, 3, 0.9, 0, 1.25]
        assert used(COMPLETIONS, prompt="a") == neutral
        with api.configured(sampling_defaults="model"):
            assert used(COMPLETIONS, prompt="a") == used("/generate", text="a") == saved
            assert used(CHAT, messages=HELLO, max_tokens=1) == saved
            assert used(COMPLETIONS, prompt="a", **dict(zip(SAVED, neutral, strict=True))) == neutral
            assert used(COMPLETIONS, prompt="a", temperature=0) == [0, *saved[1:]]
            assert used(COMPLETIONS, prompt="a", use_beam_search=True, n=2) == neutral
            assert api.ok("/server_info")["default_sampling_params"]["top_k"] == 3


def test_a_default_that_no_request_could_give_stops_the_start(tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_p": 2}')
    starting = running_api(
        fake_engines("--vocab", VOCABULARY), model=str(tmp_path), sampling_defaults="model"
    )
    with pytest.raises(StartupError, match=r"generation_config\.json.*top_p"), starting:
        pass
