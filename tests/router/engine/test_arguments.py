"""Engine's chats, and the arguments that it shares with SGLang and with `logitline serve`."""

import json
from datetime import date

import pytest
from typer.testing import CliRunner

from logitline import Engine, RequestError, StartupError, server
from logitline.cli.app import app
from logitline.config.loading import parse_config
from logitline.engine.sglang_arguments import worker_keys
from logitline.fleet.rules.specs import specs_for
from tests.release.checkpoints import write_checkpoint
from tests.support.api import HELLO, comparable, joined
from tests.support.server import fake_engines

TALK = {"max_tokens": 5, "seed": 1, "logprobs": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def start(**arguments):
    return Engine(config=parse_config({"replicas": [fake_engines()]}), progress=False, **arguments)


@pytest.fixture(scope="module")
def engine():
    with start(served_model_name=["a", "b"], template_date=date(2025, 1, 2), tp_size=1) as engine:
        yield engine


def test_a_chat_is_the_routes_reply_and_its_stream_adds_up_to_it(engine):
    reply = engine.chat(HELLO, **TALK, model="b", return_token_ids=True)
    assert (reply["model"], reply["prompt_token_ids"]) == ("b", engine.tokenize(messages=HELLO, tools=[]))
    chunks = engine.chat(HELLO, **TALK, **STREAM, model="b", return_token_ids=True)
    assert comparable(joined(chunks)) == comparable(reply)
    with pytest.raises(RequestError, match="top_p"):
        engine.chat(HELLO, top_p=2)


async def test_an_asynchronous_chat_is_the_same(engine):
    reply = comparable(engine.chat(HELLO, **TALK))
    assert comparable(await engine.async_chat(HELLO, **TALK)) == reply
    chunks = [chunk async for chunk in await engine.async_chat(HELLO, **TALK, **STREAM)]
    assert comparable(joined(chunks)) == reply


def test_a_random_seed_replays_a_whole_program():
    def seeds():
        with start(random_seed=7) as engine:
            drawn = [
                result["meta_info"]["seed"] for result in engine.generate(["a", "a"], {"max_new_tokens": 1})
            ]
            return [*drawn, engine.chat(HELLO, max_tokens=1)["seed"]]

    first = seeds()
    assert first == seeds() and len(set(first)) == 3


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_running_requests": 4, "chunked_prefill_size": 64}, {"slots": 4, "step_tokens": 64}),
        ({"context_length": 9, "max_total_tokens": 99}, {"context": 9, "kv_tokens": 99}),
        ({"dp_size": 2, "base_gpu_id": 1, "gpu_id_step": 2}, {"gpus": [1, 3]}),
        ({"tp_size": 2, "dp_size": 2, "base_gpu_id": 1}, {"tensor_parallel": 2, "gpus": [1, 2, 3, 4]}),
        ({"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": "a"}, {"draft_model": "a"}),
        ({"dtype": "half", "threads": 2}, {"dtype": "float16", "threads": 2}),
        ({"chunked_prefill_size": -1, "mem_fraction_static": 0.8, "log_level": "error"}, {}),
        ({"disable_cuda_graph": True, "attention_backend": "fa3", "enable_lora": False, "nnodes": 1}, {}),
    ],
)
def test_sglangs_arguments_become_ours(theirs, ours):
    assert worker_keys(theirs) == ours


@pytest.mark.parametrize(
    ("arguments", "instead"),
    [
        ({"pp_size": 2}, "tp_size"),
        ({"dp_size": 2, "replicas": 2}, "replicas"),
        ({"quantization": "fp8"}, "model_path"),
        ({"mem_fraction_static": 0.5, "device": "cuda"}, "kv_tokens"),
        ({"tool_call_parser": "qwen25"}, "response_template"),
        ({"speculative_algorithm": "EAGLE"}, "speculation"),
    ],
)
def test_a_refusal_says_what_to_use_instead(arguments, instead):
    with pytest.raises(StartupError, match=f"`{next(iter(arguments))}`.*`{instead}`"):
        Engine(**arguments)


def test_a_checkpoints_code_is_never_run(tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = {"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Own", "AutoTokenizer": ["own.Own", None]}
    for file in tmp_path / "config.json", tmp_path / "tokenizer_config.json":
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": classes}))
    with Engine(tmp_path, trust_remote_code=True, threads=1, max_total_tokens=1024) as engine:
        assert len(engine.generate("a", {"max_new_tokens": 2, "ignore_eos": True})["output_ids"]) == 2
    assert not (tmp_path / "ran").exists()


def test_a_draft_model_reaches_the_workers_command(monkeypatch):
    configs = []
    monkeypatch.setattr(server, "run", lambda read, _: configs.append(read()))
    assert CliRunner().invoke(app, ["serve", "--draft-model", "small"]).exit_code == 0
    [spec] = specs_for(configs[0], [0], {})
    assert "--draft-model=small" in spec.command
    with pytest.raises(StartupError, match="`draft_model` cannot go with `speculation = false`"):
        Engine(draft_model="small", speculation=False)


def test_serve_has_flags_for_the_same_settings(monkeypatch):
    configs = []
    monkeypatch.setattr(server, "run", lambda read, _: configs.append(read()))
    flags = """serve --served-model-name a --model-alias b --model-alias c --sampling-defaults model
        --response-template mine.json --no-separate-reasoning --template-date 2025-01-02
        --lora x=one --lora y=two=2 --pause-mode keep --routed-experts prime-rl"""
    assert CliRunner().invoke(app, flags.split()).exit_code == 0
    [config] = configs
    assert (config.model_names, config.sampling_defaults) == (("a", "b", "c"), "model")
    assert (config.response_template, config.separate_reasoning) == ("mine.json", False)
    assert config.template_date == date(2025, 1, 2)
    assert (config.lora, config.pause_mode, config.routed_experts) == (
        {"x": "one", "y": "two=2"},
        "keep",
        "prime-rl",
    )
