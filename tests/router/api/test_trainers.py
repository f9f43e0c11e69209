"""The requests that prime-rl, AReaL and slime send in a step, and what each reads from the replies."""

import json

import pytest

from tests.support.training import (
    PROMPT,
    TOKENS,
    Oracle,
    from_int32,
    from_object,
    let_tokens_come,
    output_logprobs,
    running,
    write_adapter,
)


@pytest.fixture
def steps(trained, tmp_path):
    """The folders of two checkpoints, of which the first is being served."""
    folders = [tmp_path / "step_0", tmp_path / "step_1"]
    for folder in folders:
        folder.mkdir()
    trained.ok("/update_weights_from_disk", {"model_path": str(folders[0])})
    return folders


def prime_rl_turn(ids, model="base", **sampling):
    fixed = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "logprobs": 1, "cache_salt": "0"}
    fixed |= {"return_token_ids": True, "stop_token_ids": [2], "skip_special_tokens": False}
    return {"model": model, "token_ids": ids, "sampling_params": fixed | {"max_tokens": 4} | sampling}


def prime_rl_tokens(reply):
    [choice] = reply["choices"]
    content = choice["logprobs"]["content"]
    assert [entry["token"] for entry in content] == [f"token_id:{each}" for each in choice["token_ids"]]
    return choice["token_ids"], [entry["logprob"] for entry in content]


def test_prime_rl_changes_the_weights_under_its_rollouts(trained, steps):
    trained.ok("/health")
    assert {card["id"]: card["max_model_len"] for card in trained.ok("/v1/models")["data"]}["base"] > 0
    with running(
        trained, trained.ok, TOKENS, prime_rl_turn(PROMPT, max_tokens=None, min_tokens=4000)
    ) as pending:
        trained.ok("/pause?mode=keep&clear_cache=false", method="POST")
        (steps[1] / "NCCL_READY").touch()
        trained.ok("/update_weights", {"weight_dir": str(steps[1])})
        trained.ok("/resume", method="POST")
        let_tokens_come(trained)
    ids, logprobs = prime_rl_tokens(pending.result())
    before, _ = pending.result()["choices"][0]["weight_versions"]
    switch = len(PROMPT) + before["end"]
    old, new = map(Oracle, steps)
    assert logprobs == old.logprobs(PROMPT + ids, len(PROMPT), switch) + new.logprobs(PROMPT + ids, switch)

    scoring = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    reply = trained.ok(TOKENS, {"model": "base", "token_ids": PROMPT + ids, "sampling_params": scoring})
    none, *rows = reply["prompt_logprobs"]
    assert (none, [next(iter(row.values()))["logprob"] for row in rows]) == (
        None,
        new.logprobs(PROMPT + ids, 1),
    )


def test_prime_rl_loads_one_name_again_and_replays_the_routing_of_each_turn(trained, steps):
    for step in "01":
        trained.ok(
            "/load_lora_adapter", {"lora_name": "r8", "lora_path": write_adapter(steps[0] / step, step)}
        )
        oracle, history, routing = Oracle(steps[0], step), list(PROMPT), []
        for _turn in range(2):
            body = prime_rl_turn(history, "r8", routed_experts_prompt_start=len(routing))
            with trained.configured(routed_experts="prime-rl"):
                text = trained.send(TOKENS, body).text
            assert '"routed_experts":{"data":"' in text  # which it cuts out before it parses the rest
            ids, logprobs = prime_rl_tokens(reply := json.loads(text))
            assert logprobs == oracle.logprobs(history + ids, len(history))
            routing += from_object(reply["choices"][0]["routed_experts"])
            assert routing == oracle.experts(history + ids)
            history += [*ids, 9]
    trained.ok("/v1/unload_lora_adapter", {"lora_name": "r8"})


def areal_rollout(ids, length, **fields):
    sampling = {"top_p": 1.0, "top_k": 10**8, "temperature": 1.0, "frequency_penalty": 0.0}
    sampling |= {
        "max_new_tokens": length,
        "stop_token_ids": [],
        "ignore_eos": True,
        "skip_special_tokens": True,
    }
    body = {"input_ids": ids, "image_data": [], "sampling_params": sampling}
    return body | {"return_logprob": True, "stream": False, **fields}


def test_areal_takes_its_aborted_rollouts_on_under_the_new_weights(trained, steps):
    body = areal_rollout(PROMPT, 4000, return_routed_experts=True)
    with trained.configured(pause_mode="abort"), running(trained, trained.ok, "/generate", body) as pending:
        trained.ok("/pause_generation", {})
        first = pending.result()
        trained.ok("/update_weights_from_disk", {"model_path": str(steps[1]), "abort_all_requests": True})
        trained.ok("/continue_generation", {})
    meta = first["meta_info"]
    ids = PROMPT + [entry[1] for entry in meta["output_token_logprobs"]]
    assert meta["finish_reason"]["type"] == "abort"
    assert len(from_int32(meta["routed_experts"])) == meta["prompt_tokens"] + meta["completion_tokens"] - 1
    assert output_logprobs(first) == Oracle(steps[0]).logprobs(ids, len(PROMPT))
    rest = trained.ok("/generate", areal_rollout(ids, 3))
    assert rest["meta_info"]["finish_reason"]["type"] == "length"
    assert output_logprobs(rest) == Oracle(steps[1]).logprobs(ids + rest["output_ids"], len(ids))


def test_areal_gives_each_version_of_its_adapter_a_name(trained, steps):
    names = ["lora-v0", "lora-v1"]
    for name in names:
        trained.ok("/pause_generation", {})
        trained.ok(
            "/load_lora_adapter", {"lora_name": name, "lora_path": write_adapter(steps[0] / name, name)}
        )
        trained.ok("/continue_generation", {})
    for name in names:
        reply = trained.ok("/generate", areal_rollout(PROMPT, 3, lora_path=name))
        assert output_logprobs(reply) == Oracle(steps[0], name).logprobs(PROMPT + reply["output_ids"], 4)


def slime_rollout(length):
    sampling = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "stop": None, "stop_token_ids": None}
    sampling |= {"skip_special_tokens": False, "no_stop_trim": True, "spaces_between_special_tokens": False}
    sampling |= {"max_new_tokens": length, "min_new_tokens": length, "sampling_seed": 7}
    return {
        "input_ids": PROMPT,
        "sampling_params": sampling,
        "return_logprob": True,
        "return_routed_experts": True,
    }


def test_slime_ends_a_step_and_checks_the_version(trained, steps):
    def load():
        return sum(
            each["num_running_reqs"] + each["num_waiting_reqs"]
            for each in trained.ok("/v1/loads?include=core")["loads"]
        )

    info = trained.ok("/server_info")
    assert (info["tp_size"], info["enable_memory_saver"], info["enable_return_routed_experts"]) == (
        1,
        False,
        True,
    )
    trained.ok("/health_generate")
    with running(trained, trained.ok, "/generate", slime_rollout(4000)) as pending:
        assert load() == 1
        trained.ok("/abort_request", {"abort_all": True})
        assert (load(), pending.result()["meta_info"]["finish_reason"]["type"]) == (0, "abort")
    trained.ok("/pause_generation", {})
    trained.ok("/flush_cache")
    trained.ok("/update_weights_from_disk", {"model_path": str(steps[1]), "weight_version": "1"})
    assert trained.ok("/get_weight_version")["weight_version"] == "1"
    trained.ok("/continue_generation", {})
    reply = trained.ok("/generate", slime_rollout(3))
    meta, ids, oracle = reply["meta_info"], PROMPT + reply["output_ids"], Oracle(steps[1])
    assert (meta["weight_version"], output_logprobs(reply)) == ("1", oracle.logprobs(ids, 4))
    assert from_int32(meta["routed_experts"]) == oracle.experts(ids)
