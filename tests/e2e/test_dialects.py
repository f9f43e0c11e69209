"""Each feature of the API once, through a real server and worker on SmolLM2-135M."""

import json
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.api import CHAT, COMPLETIONS, Client, comparable, joined
from tests.support.server import serve

PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "Name a city in France."}]
PROCESSORS = {
    "budget": "logitline.processors:ThinkingBudget",
    "no_repeat": "logitline.processors:NoRepeatNGram",
}

# It has no main guard, and its processor exists nowhere else.
SCRIPT = f"""
import json, sys
from logitline import CustomLogitProcessor, Engine

class Forced(CustomLogitProcessor):
    def __call__(self, logits, custom_param_list):
        [params] = custom_param_list
        logits[0, params["ids"][len(params["__req__"].output_ids)]] += 1000
        return logits

engine = Engine(model_path="HuggingFaceTB/SmolLM2-135M-Instruct", processors=[Forced])
sampling = [{{"max_new_tokens": 2, "n": 3, "custom_params": {{"ids": [70, 80]}}}}, json.loads(sys.argv[1])]
names = [Forced.to_str(), None]
results = engine.generate(["a", {PROMPT!r}], sampling, return_logprob=True, custom_logit_processor=names)
assert "torch" not in sys.modules
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def api():
    with serve({"processors": PROCESSORS}) as server:
        yield Client(server.url)


@pytest.fixture
def sdk(api):
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key="-", max_retries=0) as client:
        yield client


def rescored(api, prompt, output):
    body = {"echo": True, "logprobs": 0, "max_tokens": 0, "cache_salt": "cold"}
    return api.choices(prompt=prompt + output, **body)[0]["logprobs"]["token_logprobs"][len(prompt) :]


def test_all_dialects_give_the_same_bits(api):
    options = {
        "seed": 5,
        "max_tokens": 12,
        "return_token_ids": True,
        "stream_options": {"include_usage": True},
    }
    body = {"messages": QUESTION, "logprobs": True, "top_logprobs": 2} | options
    chat = api.ok(CHAT, body)
    prompt, [choice] = chat["prompt_token_ids"], chat["choices"]
    values = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    sampling = {"sampling_seed": 5, "max_new_tokens": 12}
    generated = api.ok(
        "/generate", {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    )
    assert [entry[0] for entry in generated["meta_info"]["output_token_logprobs"]] == values
    assert (generated["text"], generated["meta_info"]["cache_miss_count"]) == (
        choice["message"]["content"],
        0,
    )
    assert api.choices(prompt=prompt, logprobs=0, **options)[0]["logprobs"]["token_logprobs"] == values
    assert rescored(api, prompt, choice["token_ids"]) == values
    assert comparable(joined(api.stream(CHAT, body))) == comparable(chat)


def test_every_kind_of_request_in_one_batch_equals_its_solo_reply(api):
    kinds = [
        {},
        {"logprobs": 5, "echo": True},
        {"logprobs": 600, "logprobs_mode": "scaled", "temperature": 0.5},
        {"logprobs": 2, "logprobs_mode": "processed", "top_p": 0.8, "logprob_token_ids": [5, 7042]},
        {"prompt_logprobs": 100, "prompt_logprobs_format": "base64"},
        {"custom_logit_processor": "no_repeat", "custom_params": {"ngram_size": 1}, "logprobs": 0},
        {"use_beam_search": True, "n": 3, "logprobs": 1},
        {
            "response_format": {"type": "regex", "regex": " [a-z ]+"},
            "logprobs": 3,
            "logprobs_mode": "processed",
        },
    ]

    def ask(kind):
        return api.choices(prompt=PROMPT, seed=1, max_tokens=8, **kind)

    with ThreadPoolExecutor(len(kinds)) as pool:
        together = list(pool.map(ask, kinds))
    assert together == [ask(kind) for kind in kinds]


def test_beams_honour_a_stop_string_and_equal_their_rescoring(api):
    body = {"use_beam_search": True, "n": 3, "stop": ["7"], "logprobs": 0, "return_token_ids": True}
    choices = api.choices(prompt="1, 2, 3, 4,", **body)
    assert len(choices) == 3
    assert "7" in [choice["matched_stop"] for choice in choices]
    for choice in choices:
        values = choice["logprobs"]["token_logprobs"]
        assert "7" not in choice["text"]
        assert values == rescored(api, choice["prompt_token_ids"], choice["token_ids"])
        assert choice["cumulative_logprob"] == pytest.approx(sum(values), abs=1e-5)


@pytest.mark.parametrize("skip", [True, False])
def test_a_stop_string_that_names_a_special_token_ends_a_beam(api, skip):
    prompt = "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nYes."
    body = {"use_beam_search": True, "n": 2, "max_tokens": 6, "length_penalty": 0, "ignore_eos": True}
    body |= {"stop": ["<|im_end|>"], "skip_special_tokens": skip, "return_token_ids": True, "logprobs": 0}
    best = api.choices(prompt=prompt, **body)[0]
    assert (best["finish_reason"], len(best["token_ids"])) == ("stop", 1)
    assert best["token_ids"][0] == 2  # <|im_end|>
    assert best["cumulative_logprob"] == pytest.approx(sum(best["logprobs"]["token_logprobs"]), abs=1e-5)


def test_a_stop_string_keeps_the_count_of_cached_tokens(api):
    body = {"text": "1, 2, 3, 4, " * 8, "sampling_params": {"stop": ",", "temperature": 0}}
    cold, warm = (api.ok("/generate", body)["meta_info"] for _ in range(2))
    assert warm["finish_reason"] == {"type": "stop", "matched": ","}
    assert warm["cached_tokens"] > cold["cached_tokens"]


def test_the_sdk_parses_structured_output(sdk):
    class City(pydantic.BaseModel):
        name: Literal["Paris", "Lyon"]
        capital: bool

    reply = sdk.chat.completions.parse(
        model=None, messages=QUESTION, response_format=City, temperature=0, max_tokens=60
    )
    assert isinstance(reply.choices[0].message.parsed, City)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"type": "choice", "choice": ["Lyon", "Lyon 🦊", "a|b"]}, r"Lyon|Lyon 🦊|a\|b"),
        ({"type": "regex", "regex": r"[0-9]{3}-[A-Z]{2}"}, r"[0-9]{3}-[A-Z]{2}"),
    ],
)
def test_every_sample_follows_its_grammar(api, form, pattern):
    for choice in api.ok(CHAT, {"messages": QUESTION, "response_format": form, "n": 4, "seed": 1})["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"])
        assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"response_format": {"type": "regex", "regex": "("}}, "response_format"),
        ({"structured_outputs": {"json": {"type": "nothing"}}}, "structured_outputs"),
        ({"custom_logit_processor": "budget"}, "custom_logit_processor"),
    ],
)
def test_a_workers_refusal_is_a_400_even_for_a_stream(api, options, field):
    api.refuses(COMPLETIONS, {"prompt": PROMPT, "stream": True} | options, field)


def test_the_shipped_processors_act(api):
    body = {"prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 6, "return_token_ids": True}
    [plain] = api.choices(**body)
    [varied] = api.choices(custom_logit_processor="no_repeat", custom_params={"ngram_size": 1}, **body)
    [closed] = api.choices(
        custom_logit_processor="budget", custom_params={"thinking_budget": 3, "end_token_id": 99}, **body
    )
    assert len(set(plain["token_ids"])) < len(set(varied["token_ids"])) == 6
    assert closed["token_ids"][:4] == [*plain["token_ids"][:3], 99]


def test_scores_equal_the_rescoring_of_their_labels(api):
    labels = [api.ids(text) for text in (" Paris", " Paris, France", " the city of Lyon")]
    [row] = api.ok("/v1/score", {"query": PROMPT, "items": [""], "label_token_ids": labels})["scores"]
    assert row == [math.exp(math.fsum(rescored(api, api.ids(PROMPT), label))) for label in labels]
    assert row[0] > row[1] > 0


def test_a_decision_computes_its_input_once(sdk):
    text = "The lighthouse keeper in Paris kept a careful log of every ship. " * 20
    cities = [{"value": name} for name in ("Paris", "Paris, Texas", "Buenos Aires")]
    decision = sdk.decisions.create(
        model=None,
        input=text,
        questions=[
            {"type": "choice", "instructions": "Where is the keeper?", "choices": cities},
            {"type": "predicate", "instructions": "Is there a log?"},
        ],
    )
    usage = decision.usage
    assert decision.answers[0].choice == "Paris"
    assert usage.input_tokens - usage.input_tokens_details.cached_tokens < usage.input_tokens / 2


def test_a_debiased_decision_computes_its_input_once_for_all_orders(api):
    text = "A shepherd near Lima counted her llamas twice on every morning. " * 8
    cities = [{"value": name} for name in ("Oslo", "Lima", "Rome")]
    questions = [
        {"type": "choice", "instructions": "Where is she?", "choices": order}
        for order in (cities, cities[::-1])
    ]
    reply = api.ok("/v1/decisions", {"input": text, "questions": questions, "debias": True})
    first, second = reply["answers"]
    assert first["probabilities"] == second["probabilities"][::-1]
    computed = reply["usage"]["input_tokens"] - reply["usage"]["input_tokens_details"]["cached_tokens"]
    assert computed < 2 * len(api.ids(text)) + 30  # the template's own tokens


def test_an_engine_in_a_plain_script_gives_the_servers_bits_beside_a_processor(api, tmp_path):
    sampling = {"max_new_tokens": 8, "sampling_seed": 3, "temperature": 0.7}
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    run = subprocess.run([sys.executable, script, json.dumps(sampling)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    *forced, neighbour = json.loads(run.stdout)
    body = {
        "text": PROMPT,
        "sampling_params": sampling,
        "return_logprob": True,
        "return_text_in_logprobs": True,
    }
    served = api.ok("/generate", body)
    assert [result["output_ids"] for result in forced] == [[70, 80]] * 3
    assert neighbour["meta_info"]["output_token_logprobs"] == served["meta_info"]["output_token_logprobs"]
