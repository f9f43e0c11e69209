"""Adapters, updates in the middle of a reply and routed experts, on real workers with a tiny model."""

import base64
import os
import signal

import numpy
import pytest

from tests.support.adapters import write_adapter
from tests.support.api import Client
from tests.support.server import serve
from tests.support.tiny_model import write_tiny_model
from tests.support.training import TOKENS, from_npy, output_logprobs, running

FAMILY = "qwen3_moe"
PROMPT = list(range(10, 80))
DRAW = {"max_new_tokens": 12, "ignore_eos": True, "sampling_seed": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    for seed, name in enumerate(("base", "next")):
        write_tiny_model(folder / name, FAMILY, seed=seed, max_position_embeddings=8192)
    for seed, name in enumerate(("tuned", "other")):
        write_adapter(folder / name, folder / "base", seed=seed, only="attn")
    return folder


@pytest.fixture(scope="module")
def api(folder):
    with serve(
        {}, folder / "tuned", "--served-model-name", "tuned", "--lora", f"other={folder}/other"
    ) as server:
        yield Client(server.url)


def generate(api, **fields):
    return api.ok(
        "/generate", {"input_ids": PROMPT, "sampling_params": DRAW, "return_logprob": True} | fields
    )


def numbers(reply):
    return reply["output_ids"], output_logprobs(reply), reply["meta_info"]["system_fingerprint"]


def rescored(api, ids, start, **fields):
    reply = generate(
        api, input_ids=ids, sampling_params={"max_new_tokens": 0}, logprob_start_len=start - 1, **fields
    )
    return [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]


def test_a_mixed_batch_gives_the_solo_replies_also_from_a_worker_that_was_started_again(api, folder):
    base = str(folder / "base")
    alone = [numbers(generate(api, model=model)) for model in (base, None, "other")]
    assert len({str(logprobs) for _, logprobs, _ in alone}) == 3
    [replica] = api.ok("/status")["replicas"]
    os.kill(replica["pid"], signal.SIGKILL)
    batch = generate(api, input_ids=[PROMPT] * 3, model=base, lora_path=[None, "tuned", "other"])
    assert list(map(numbers, batch)) == alone
    assert api.ok("/status")["replicas"][0]["restarts"] == 1


def test_each_token_of_a_kept_reply_equals_its_rescoring_under_the_version_that_it_names(api, folder):
    def update(name, **fields):
        api.ok(
            "/update_weights_from_disk", {"model_path": str(folder / name), "weight_version": name, **fields}
        )

    update("base")
    sampling = {"logprobs": 0, "ignore_eos": True, "seed": 1}
    with running(api, api.ok, TOKENS, {"token_ids": PROMPT, "sampling_params": sampling}) as pending:
        update("next", keep_requests=True)
        generate(api, sampling_params=DRAW | {"max_new_tokens": 100})  # which leaves it time to recompute
    [choice] = pending.result()["choices"]
    ids, logprobs = (
        PROMPT + choice["token_ids"],
        [entry["logprob"] for entry in choice["logprobs"]["content"]],
    )
    assert [span["version"] for span in choice["weight_versions"]] == ["base", "next"]
    for span in reversed(choice["weight_versions"]):
        update(span["version"])
        start, end = len(PROMPT) + span["start"], len(PROMPT) + span["end"]
        assert logprobs[span["start"] : span["end"]] == rescored(api, ids[:end], start)
        assert span["system_fingerprint"] == numbers(generate(api))[2]


def test_a_broken_adapter_is_refused_with_the_workers_reason(api, folder, tmp_path):
    write_adapter(tmp_path, folder / "base", only="attn", use_dora=True)
    error = api.error("/load_lora_adapter", {"lora_name": "other", "lora_path": str(tmp_path)})
    assert (error["param"], "dora" in error["message"].lower()) == ("lora_path", True)
    assert api.ok("/v1/models/other")["root"] == str(folder / "other")


def test_the_experts_of_a_reply_are_those_of_its_rescoring_with_and_without_a_cache(api):
    asked = {"return_routed_experts": True, "model": "other"}
    reply = generate(api, **asked)
    ids, experts = PROMPT + reply["output_ids"], base64.b64decode(reply["meta_info"]["routed_experts"])
    for salt in "", "cold":
        sampling = {"max_tokens": 0, "cache_salt": salt, "routed_experts_prompt_start": 3}
        scored = api.ok(TOKENS, {"token_ids": ids, "sampling_params": sampling, **asked})
        assert (scored["usage"]["prompt_tokens_details"]["cached_tokens"] == 0) == bool(salt)
        rows = numpy.array(from_npy(scored["choices"][0]["routed_experts"]), "<i4")
        assert len(rows) == len(ids) - 1 - 3 and len(numpy.unique(rows, axis=0)) > 1
        assert rows.tobytes() == experts[3 * rows[0].nbytes :]
