import json

import pytest

from logitline.config import DEFAULT_MODEL
from tests.support.api import CHAT, COMPLETIONS, HELLO, Client, running_api
from tests.support.server import fake_engines, serve
from tests.support.training import ENDLESS, PROMPT, TOKENS, Oracle, output_logprobs, running, write_adapter

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
DRAW = {"seed": 1, "max_tokens": 3}
ROUTES = {
    COMPLETIONS: ({"prompt": "a", **DRAW}, "choices"),
    CHAT: ({"messages": HELLO, **DRAW}, "choices"),
    "/v1/responses": (
        {"input": "a", "seed": 1, "max_output_tokens": 3, "return_token_ids": True},
        "token_ids",
    ),
    "/v1/messages": ({"messages": HELLO, **DRAW}, "content"),
    TOKENS: ({"token_ids": PROMPT, "sampling_params": DRAW}, "choices"),
    "/generate": ({"text": "a", "sampling_params": {"sampling_seed": 1, "max_new_tokens": 3}}, "output_ids"),
    "/v1/score": ({"items": ["a"], "label_token_ids": [5, [6, 7]]}, "scores"),
    "/v1/decisions": (
        {"input": "a", "questions": [{"type": "predicate", "instructions": "Is it?"}]},
        "answers",
    ),
}


def scored(api, **fields):
    [choice] = api.choices(prompt=PROMPT, max_tokens=0, echo=True, logprobs=0, **fields)
    return choice["logprobs"]["token_logprobs"][1:]


def expected(adapter=""):
    return Oracle(adapter=adapter).logprobs(PROMPT, 1)


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_takes_an_adapter_in_each_spelling(moe, path):
    body, key = ROUTES[path]

    def result(**choice):
        reply = moe.ok(path, body | choice)
        return reply.get("meta_info", reply)["system_fingerprint"], reply[key]

    base, first, second = result(), result(model="a"), result(model="base:b:1")
    assert first == result(lora_path="a") == result(model="base:a") == result(model="base", lora_path="a")
    assert second == result(model="b:1", lora_path="b:1")
    assert base == result(model="base", lora_path="")
    for part in zip(base, first, second, strict=True):
        assert len(set(map(str, part))) == 3
    for field in "model", "lora_path":
        assert moe.error(path, body | {field: "c"}, 404)["param"] == field
    moe.refuses(path, body | {"model": "a", "lora_path": "b:1"}, "lora_path")


def test_a_batch_has_an_adapter_and_a_fingerprint_for_each_prompt(moe):
    body = {"input_ids": [PROMPT] * 3, "return_logprob": True, "sampling_params": {"max_new_tokens": 2}}
    names = ["a", None, "b:1"]
    for name, reply in zip(names, moe.ok("/generate", body | {"lora_path": names}), strict=True):
        assert output_logprobs(reply) == Oracle(adapter=name or "").logprobs(PROMPT + reply["output_ids"], 4)
        alone = moe.ok(COMPLETIONS, {"prompt": "a", "max_tokens": 1, "model": name})
        assert (alone["model"], alone["system_fingerprint"]) == (
            name or "base",
            reply["meta_info"]["system_fingerprint"],
        )


def test_adapters_are_listed_after_their_base_and_pass_where_nothing_is_computed(moe):
    cards = moe.ok("/v1/models")["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [
        ("base", None),
        ("a", "base"),
        ("b:1", "base"),
    ]
    assert moe.ok("/v1/models/a") == cards[1]
    assert [(each["name"], each["path"]) for each in moe.ok("/status")["adapters"]] == [
        (card["id"], card["root"]) for card in cards[1:]
    ]
    assert moe.ok("/tokenize", {"prompt": "a", "model": "a"})["tokens"] == moe.ids("a")
    assert moe.ok("/detokenize", {"tokens": moe.ids("a"), "lora_path": "a"}) == {"prompt": "a"}
    assert moe.ok("/v1/messages/count_tokens", {"messages": HELLO, "model": "base:a"})["input_tokens"]


def test_a_name_is_loaded_replaced_and_unloaded(moe, tmp_path):
    name = 'ünï "x" %s=/'
    first, second = ({"lora_name": name, "lora_path": write_adapter(tmp_path / v, v)} for v in "12")
    assert moe.ok(LOAD, first | {"is_3d_lora_weight": False})["loaded_adapters"][name] == first["lora_path"]
    assert "load_inplace" in moe.refuses(LOAD, second, "lora_name")
    moe.refuses("/load_lora_adapter", second | {"load_inplace": False}, "lora_name")
    assert (
        moe.error(LOAD, second | {"lora_path": str(tmp_path), "load_inplace": True})["param"] == "lora_path"
    )
    assert scored(moe, model=name) == expected("1")
    moe.ok(LOAD, second | {"load_inplace": True})
    assert scored(moe, model=name) == expected("2")
    moe.ok("/load_lora_adapter", first | {"pinned": True})
    assert scored(moe, model=name) == expected("1")
    assert name not in moe.ok(UNLOAD, {"lora_name": name})["loaded_adapters"]
    moe.error(COMPLETIONS, {"prompt": "a", "model": name}, 404)
    assert moe.error("/unload_lora_adapter", {"lora_name": name}, 404)["param"] == "lora_name"


@pytest.mark.parametrize("name", ["", "two\nlines", "ends\n", "base", DEFAULT_MODEL])
def test_a_bad_name_is_refused(moe, tmp_path, name):
    moe.refuses(LOAD, {"lora_name": name, "lora_path": write_adapter(tmp_path, "x")}, "lora_name")


def test_a_running_request_keeps_the_adapter_that_it_started_with(moe, tmp_path):
    moe.ok(LOAD, {"lora_name": "c", "lora_path": write_adapter(tmp_path / "old", "old")})
    body = {"input_ids": PROMPT, "lora_path": "c", "return_logprob": True, "sampling_params": ENDLESS}
    with running(moe, moe.ok, "/generate", body) as pending:
        moe.ok("/load_lora_adapter", {"lora_name": "c", "lora_path": write_adapter(tmp_path / "new", "new")})
        assert scored(moe, model="c") == expected("new")
        moe.ok(UNLOAD, {"lora_name": "c"})
        assert not pending.done()
    reply = pending.result()
    assert output_logprobs(reply) == Oracle(adapter="old").logprobs(PROMPT + reply["output_ids"], 4)


def test_replicas_without_the_feature_refuse_an_adapter(tmp_path):
    with running_api(fake_engines("--features", "exact")) as api:
        error = api.error(LOAD, {"lora_name": "a", "lora_path": write_adapter(tmp_path, "a")})
    assert (error["param"], "`adapters`" in error["message"]) == ("lora_path", True)


def test_an_adapters_folder_is_served_on_its_base_beside_those_of_the_flags(tmp_path):
    folder = write_adapter(tmp_path / "tuned", "tuned")
    (tmp_path / "tuned/adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": DEFAULT_MODEL})
    )
    config = {"replicas": [fake_engines()], "lora": {"filed": write_adapter(tmp_path / "filed", "filed")}}
    flags = [folder, "--model-alias", "alias", "--lora", f"flag={write_adapter(tmp_path / 'a=b', 'flag')}"]
    with serve(config, *flags) as server:
        api = Client(server.url)
        names = [card["id"] for card in api.ok("/v1/models")["data"]]
        assert names == [folder, "alias", DEFAULT_MODEL, "filed", "flag"]
        found = [scored(api, model=name) for name in [None, *names]]
        assert found == [expected(each) for each in ("tuned", "tuned", "tuned", "", "filed", "flag")]
        assert scored(api, model=folder, lora_path="flag") == expected("flag")
        api.refuses(UNLOAD, {"lora_name": folder}, "lora_name")
        api.ok("/load_lora_adapter", {"lora_name": folder, "lora_path": write_adapter(tmp_path / "2", "2")})
        assert scored(api) == expected("2")

        server.write_config(config | {"pause_mode": "keep"})
        server.wait_for_log("Reloaded the config")
        server.write_config(config | {"lora": {}})
        server.wait_for_log("`lora` can change only with a restart")
