import asyncio
import pickle

import numpy as np
import pytest

from logitline import CustomLogitProcessor, Engine, RequestError, StartupError
from logitline.config.loading import parse_config
from logitline.engine.settings import engine_config, processor_specs
from logitline_protocol.fake import FakeModel
from logitline_protocol.lines import Params
from tests.support.server import fake_engines, is_running, wait_for
from tests.support.training import Oracle, from_int32, moe_engines, output_logprobs, write_adapter

PROMPT = [504, 3575, 282]
SEEDED = {"sampling_seed": 1, "max_new_tokens": 6}
ENDLESS = {"max_new_tokens": 8000, "ignore_eos": True}
CONFIG = {"limits": {"max_prompts": 4}, "fleet": {"max_queued_requests": 16}}


def start(*flags):
    return Engine(config=parse_config(CONFIG | {"replicas": [fake_engines(*flags)]}))


def status(engine):
    return engine._service.fleet.status()


@pytest.fixture(scope="module")
def engine():
    with start("--step-delay", 0.002) as engine:
        yield engine


def test_a_beam_search_is_one_result_and_streams_its_steps(engine):
    sampling = {"beam_width": 3, "n": 2, "max_new_tokens": 4}
    *live, last = engine.generate(input_ids=PROMPT, sampling_params=sampling, stream=True)
    assert [len(chunk["output_ids"]) for chunk in live] == [1, 2, 3]
    result = engine.generate(input_ids=PROMPT, sampling_params=sampling)
    assert len(result["meta_info"]["beam_results"]) == 2
    assert result["meta_info"]["beam_results"] == last["meta_info"]["beam_results"]


@pytest.mark.parametrize("count", [1, 3])
def test_entries_are_tuples_with_their_text(engine, count):
    options = {
        "return_logprob": True,
        "logprob_start_len": 1,
        "top_logprobs_num": 3,
        "token_ids_logprob": [282],
    }
    results = engine.generate(input_ids=np.array([PROMPT] * count), sampling_params=SEEDED, **options)
    scores = FakeModel().scores(PROMPT[:2], 282, 3)
    assert len(results) == count
    for result in results:
        meta = result["meta_info"]
        assert result["output_ids"] == FakeModel().generate(PROMPT, 6, Params(seed=1))
        assert meta["input_token_logprobs"] == [(None, 3575, " capital"), (scores.logprob, 282, " of")]
        assert meta["input_token_ids_logprobs"] == [None, [(scores.logprob, 282, " of")]]
        assert [entry[:2] for entry in meta["input_top_logprobs"][1]] == [
            *zip(scores.top_logprobs, scores.top_ids, strict=True)
        ]
        assert "".join(text for _, _, text in meta["output_token_logprobs"]) == result["text"]


@pytest.mark.parametrize("prompt", ["The capital of", ["The capital of"] * 2])
def test_start_minus_1_gives_output_entries_only(engine, prompt):
    results = engine.generate(prompt, SEEDED, return_logprob=True, logprob_start_len=-1)
    for result in results if isinstance(prompt, list) else [results]:
        meta = result["meta_info"]
        assert (meta["input_token_logprobs"], len(meta["output_token_logprobs"])) == ([], 6)


def test_a_batch_beyond_the_servers_limits_comes_back_in_order_with_progress(engine, capsys):
    prompts = [[token] for token in range(100, 160)]
    results = engine.generate(input_ids=prompts, sampling_params=SEEDED | {"n": 2})
    expected = [
        FakeModel().generate(prompt, 6, Params(seed=1, choice=n)) for prompt in prompts for n in (0, 1)
    ]
    assert [result["output_ids"] for result in results] == expected
    assert "60/60" in capsys.readouterr().err


async def test_every_way_of_calling_gives_the_same_inside_a_running_loop(engine):
    text = engine.generate("a", SEEDED)["text"]
    streamed = list(engine.generate("a", SEEDED, stream=True))
    awaited = [chunk async for chunk in await engine.async_generate("a", SEEDED, stream=True)]
    gathered = await asyncio.gather(*(engine.async_generate("a", SEEDED) for _ in range(3)))
    assert {result["text"] for result in (streamed[-1], awaited[-1], *gathered)} == {text}
    assert all(len(chunk["output_ids"]) == chunk["meta_info"]["completion_tokens"] for chunk in streamed)


async def test_an_abandoned_stream_or_a_cancelled_call_frees_its_slots(engine):
    stream = engine.generate("a", ENDLESS, stream=True)
    next(stream)
    call = asyncio.create_task(engine.async_generate(["a", "b"], ENDLESS))
    await asyncio.to_thread(wait_for, lambda: status(engine).open_requests == 3)
    del stream
    call.cancel()
    await asyncio.to_thread(wait_for, lambda: status(engine).open_requests == 0, 10)


def test_one_failing_prompt_ends_its_batch(engine):
    with pytest.raises(RequestError, match="masked"):
        engine.generate(["a", "b"], [ENDLESS, {"allowed_token_ids": [2], "min_new_tokens": 1}])
    wait_for(lambda: status(engine).open_requests == 0, 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampling_params": {"temperature": float("nan")}}, "sampling_params.temperature"),
        ({"sampling_params": {"custom_params": {"f": print}}}, "JSON values"),
        ({"return_hidden_states": True}, "return_hidden_states"),
        ({"top_logprobs_num": 2}, "top_logprobs_num"),
    ],
)
def test_a_bad_argument_is_named(engine, options, message):
    with pytest.raises(RequestError, match=message):
        engine.generate("a", **options)


def test_options_of_a_whole_batch_may_be_meant_for_only_some_of_its_prompts():
    with start("--processors", "p") as engine:
        plain, special = engine.generate(
            ["a", "a"],
            SEEDED | {"custom_params": {"x": 1}},
            custom_logit_processor=[None, "p"],
            return_logprob=[False, True],
            top_logprobs_num=2,
        )
        assert plain["output_ids"] == engine.generate("a", SEEDED)["output_ids"] != special["output_ids"]
        assert len(special["meta_info"]["output_top_logprobs"][0]) == 2


def test_scores_decisions_and_ids_need_no_server(engine):
    assert engine.tokenize("The capital of") == PROMPT
    assert engine.score("The", [" capital"], [282]) == [
        [pytest.approx(np.exp(FakeModel().scores(PROMPT[:2], 282).logprob), abs=0)]
    ]
    [answer] = engine.decide("a", [{"type": "predicate", "instructions": "b", "name": "c"}])["answers"]
    assert (answer["type"], answer["name"]) == ("predicate", "c")


async def test_weights_can_change_and_shutdown_ends_workers_and_open_calls(tmp_path):
    with start("--step-delay", 0.002) as engine:
        assert engine.update_weights_from_disk(tmp_path, "2") == "2"
        engine.flush_cache()
        assert engine.generate("a", SEEDED)["meta_info"]["weight_version"] == "2"
        [replica] = status(engine).replicas
        call = asyncio.create_task(engine.async_generate("a", ENDLESS))
        await asyncio.to_thread(wait_for, lambda: status(engine).open_requests)
    assert not is_running(replica.pid)
    with pytest.raises(RequestError, match="shutting down"):
        await call
    with pytest.raises(RequestError, match="shut down"):
        engine.generate("a")
    engine.shutdown()


def test_a_wrong_setting_is_named_with_the_nearest_one():
    with pytest.raises(StartupError, match="threads"):
        Engine(thread=2)


def test_arguments_override_a_config_file(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('model = "a"\nlogprobs_mode = "raw"\n[processors]\nx = "m:X"\n[[replicas]]\ncount = 3\n')
    config = engine_config(
        path, {"model": "b", "logprobs_mode": None}, {"count": None}, {"processors": {"y": "m:Y"}}
    )
    assert (config.model, config.logprobs_mode, config.replicas[0].count) == ("b", "raw", 3)
    assert config.processors == {"x": "m:X", "y": "m:Y"}


def test_a_class_that_no_worker_could_import_travels_in_a_file(tmp_path):
    class Doubling(CustomLogitProcessor):
        def __call__(self, logits, custom_param_list):
            return logits * 2

    with open(processor_specs([Doubling], tmp_path)["Doubling"], "rb") as file:
        assert pickle.load(file)()(3, []) == 6


def test_a_call_picks_an_adapter_that_was_given_or_loaded(tmp_path):
    config = parse_config({"replicas": [moe_engines()]})
    with Engine(
        config=config, enable_lora=True, lora_paths=[f"a={write_adapter(tmp_path / 'a', 'a')}"]
    ) as engine:
        write_adapter(tmp_path / "b", "b")
        engine.load_lora_adapter("b", tmp_path / "b")
        options = {"lora_path": ["a", "b", None], "return_logprob": True, "return_routed_experts": True}
        results = engine.generate(input_ids=[PROMPT] * 3, sampling_params=SEEDED, **options)
        for name, result in zip(("a", "b", ""), results, strict=True):
            oracle, ids = Oracle(adapter=name), PROMPT + result["output_ids"]
            assert output_logprobs(result) == oracle.logprobs(ids, len(PROMPT))
            assert from_int32(result["meta_info"]["routed_experts"]) == oracle.experts(ids)
        engine.unload_lora_adapter("b")
        with pytest.raises(RequestError, match="No adapter is loaded as `b`"):
            engine.generate("a", lora_path="b")


def test_a_stream_goes_on_through_an_update_and_through_a_pause(tmp_path):
    with start("--step-delay", 0.002) as engine:
        chunks = engine.generate(input_ids=PROMPT, sampling_params=ENDLESS, stream=True)

        def wait_for_version(version):
            return next(c for c in chunks if c["meta_info"]["weight_versions"][-1]["version"] == version)

        wait_for_version("default")
        engine.update_weights_from_disk(tmp_path, "1", keep_requests=True)
        wait_for_version("1")
        engine.pause_generation("keep")
        engine.update_weights_from_disk(tmp_path, "2")
        engine.continue_generation()
        assert len(wait_for_version("2")["meta_info"]["weight_versions"]) == 3
        engine.pause_generation("abort")
        assert list(chunks)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"lora": "folder"}, "maps names to folders"),
        ({"lora": ["a=x", {"lora_name": "a", "lora_path": "y"}]}, "a name twice"),
        ({"lora": {"a": "x"}, "lora_paths": ["y"]}, "give only one"),
        ({"lora": {"a": "/absent"}}, "cannot serve the adapter"),
    ],
)
def test_a_bad_adapter_stops_the_start(arguments, words):
    with pytest.raises(StartupError, match=words):
        Engine(config=parse_config({"replicas": [fake_engines()]}), **arguments)
