"""Programs written against the release: Engine's calls, the names that the docs offer, and the flags."""

import inspect
import pkgutil

import numpy as np
import pytest
import typer

from logitline import CustomLogitProcessor, Engine, RequestError, StartupError
from tests.release.pins import Pins
from tests.release.replies import lasting

PINS = Pins("python")

DRAW = {"max_new_tokens": 2, "sampling_seed": 1, "temperature": 0.8}
METHODS = "generate async_generate score decide tokenize update_weights_from_disk flush_cache shutdown"
LINES = "Params Begin Ready Status Token Scores Logprob PromptLogprob Beam Done Error"
NAMES = [
    *(f"logitline:{name}" for name in ("Engine", "RequestError", "CustomLogitProcessor.to_str")),
    *(f"logitline:Engine.{name}" for name in METHODS.split()),
    *(f"logitline.processors:{name}.__call__" for name in ("ThinkingBudget", "NoRepeatNGram")),
    *(f"logitline_protocol.lines:{name}" for name in LINES.split()),
    *(f"logitline_protocol.fake:FakeModel{name}" for name in ("", ".generate", ".scores", ".lines")),
    "logitline_protocol.host:serve",
    "logitline_protocol.options:open_listener",
]


class Forced(CustomLogitProcessor):
    def __call__(self, logits, custom_param_list):
        for row, params in zip(logits, custom_param_list, strict=True):
            request = params["__req__"]
            row[request.origin_input_ids[0] + params["step"] * len(request.output_ids)] += 1000
        return logits


@pytest.fixture(scope="module")
def engine(checkpoints, tmp_path_factory):
    # A worker that could import this file would need pytest's paths.
    source = tmp_path_factory.mktemp("processors") / "forced.py"
    source.write_text(f"from logitline import CustomLogitProcessor\n{inspect.getsource(Forced)}")
    processors = {"forced": f"{source}:Forced"}
    settings = {"replicas": 1, "threads": 1, "slots": 8, "context": 256, "kv_tokens": 1024, "device": "cpu"}
    with Engine(checkpoints / "first", processors=processors, progress=False, **settings) as running:
        yield running


def test_generate_keeps_its_results(engine):
    logprobs = {
        "return_logprob": True,
        "logprob_start_len": 0,
        "top_logprobs_num": 1,
        "token_ids_logprob": [9],
    }
    forced = DRAW | {"custom_params": {"step": 2}}
    results = {
        "text": engine.generate("the cat", DRAW, **logprobs),
        "batch": engine.generate(prompt=["a", "b"], sampling_params=[DRAW, DRAW | {"temperature": 0}]),
        "samples": engine.generate(None, DRAW | {"n": 2}, [5, 6]),
        "array": engine.generate(input_ids=np.array([[5, 6]]), sampling_params=DRAW),
        "stream": list(engine.generate("the cat", DRAW, stream=True, return_logprob=True))[-1],
        "processor": engine.generate("a", forced, custom_logit_processor=Forced.to_str()),
    }
    PINS.hold("generate", lasting(results))


async def test_async_generate_keeps_its_results(engine):
    chunks = [chunk async for chunk in await engine.async_generate("the cat", DRAW, stream=True)]
    PINS.hold("async_generate", lasting([await engine.async_generate(["the cat"], DRAW), chunks[-1]]))


def test_the_other_calls_keep_their_results(engine, checkpoints):
    results = {
        "score": engine.score("the ", ["a", "b"], [66, [67, 68]], apply_softmax=True),
        "decide": engine.decide("the cat", [{"type": "predicate", "instructions": "Is it?"}]),
        "tokenize": engine.tokenize("the café"),
        "tokenize a chat": engine.tokenize(messages=[{"role": "user", "content": "a"}]),
        "flush_cache": engine.flush_cache(),
        "update": engine.update_weights_from_disk(checkpoints / "second", "two"),
        "after the update": engine.generate("the cat", DRAW, return_logprob=True),
        "update again": engine.update_weights_from_disk(checkpoints / "first", weight_version="default"),
    }
    PINS.hold("other calls", lasting(results, checkpoints))


def test_errors_keep_their_classes_and_attributes(engine):
    with pytest.raises(RequestError) as caught:
        engine.generate("a", {"max_new_tokens": 300})
    PINS.hold(
        "RequestError", {key: getattr(caught.value, key) for key in ("message", "param", "code", "status")}
    )
    with pytest.raises(StartupError, match="thread"):
        Engine(thread=1)


@pytest.mark.parametrize("name", NAMES)
def test_a_documented_name_takes_its_released_arguments(name):
    parameters = list(inspect.signature(pkgutil.resolve_name(name)).parameters.values())
    named = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    signature = {
        "positions": {
            each.name: place for place, each in enumerate(named) if each.kind is not each.KEYWORD_ONLY
        },
        "required": [each.name for each in named if each.default is each.empty],
        "defaults": {
            each.name: each.default if isinstance(each.default, str | int | float | None) else "another"
            for each in named
            if each.default is not each.empty
        },
    }
    PINS.hold(name, signature)


@pytest.mark.parametrize("program", ["logitline.cli.app:app", "logitline_worker.cli:app"])
def test_a_command_keeps_its_arguments_flags_and_defaults(program):
    def described(command):
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each.param_type_name == "option"]
        return {
            "arguments": {place: [each.required, each.default] for place, each in enumerate(arguments)},
            "required": [each.opts for each in options if each.required],
            "flags": {
                # The fake engine declares all features by default, and there may be more of them.
                flag: [
                    each.is_flag,
                    each.multiple,
                    each.envvar,
                    None if flag == "--features" else each.default,
                ]
                for each in options
                for flag in each.opts + each.secondary_opts
            },
            "commands": {name: described(each) for name, each in getattr(command, "commands", {}).items()},
        }

    PINS.hold(program, described(typer.main.get_command(pkgutil.resolve_name(program))))
