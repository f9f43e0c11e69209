"""A fingerprint keeps its bits, and the same bits keep their fingerprint, on every machine."""

import hashlib
import json

import pytest

from logitline_worker.backends.devices import open_backend
from tests.release.checkpoints import CONFIGS, END_ID, VOCABULARY, WEIGHT_TYPES, hashes, write_checkpoint
from tests.release.pins import Pins, digest
from tests.support.worker import ask, make_worker, request, run

PINS = Pins("bits")
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "name": {"type": "string", "maxLength": 3}},
    "required": ["ok", "name"],
    "additionalProperties": False,
}


def prompt(length):
    return (hashes("prompt", length) % (VOCABULARY - 2) + 2).tolist()


def sampled(end_id, long):
    short = prompt(9)
    common = {"logprobs": 3, "stop_ids": (end_id,)}
    shaped = common | {"mode": "processed"}
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2}
    scaled = {"mode": "scaled", "prompt_mode": "scaled", "prompt_logprobs": 1, "prompt_start": 4}
    beams = {"beams": 3, "length_penalty": 0.7, "min_tokens": 2, "beam_stops": ("e", " t")}
    return {
        "greedy": request(prompt(long), 6, temperature=0, prompt_logprobs=2, ids=(7, 300), **common),
        "raw": request(short, 6, seed=2**64 - 1, choice=2, **common),
        "scaled": request(short, 6, seed=-5, temperature=0.7, **scaled, **common),
        "top_k": request(short, 6, seed=1, top_k=7, temperature=1.5, **shaped),
        "top_p": request(short, 6, seed=2, top_p=0.6, **shaped),
        "min_p": request(short, 6, seed=3, min_p=0.2, **shaped),
        "penalties": request(
            short, 6, seed=4, bias=((40, 9.5), (41, 9.0), (42, -3.0)), **penalties, **shaped
        ),
        "masks": request(short, 6, seed=5, allowed=(end_id, 50, 51), min_tokens=3, ids=(52,), **shaped),
        "resumed": request(short, 6, seed=6, resume=3, **penalties, **shaped),
        "beams": request(short, 4, **beams, **common),
    }


def constrained(end_id):
    common = {"seed": 8, "logprobs": 2, "mode": "processed", "stop_ids": (end_id,)}
    grammars = {
        "regex": r"[a-z]{2,5} \d{1,2}é?",
        "json_schema": json.dumps(SCHEMA),
        "choice": json.dumps(["yes", "no", "not yet"]),
    }
    return {
        kind: request(prompt(9), 30, grammar_kind=kind, grammar=grammar, **common)
        for kind, grammar in grammars.items()
    }


def bits(reply):
    def exact(values):
        return [float(value).hex() for value in values]

    rows = [
        (s.rank, list(s.top_ids), exact([s.logprob, *s.top_logprobs, *s.named_logprobs]))
        for s in reply.prompt_scores + reply.scores
    ]
    beams = [(exact([score, total]), reason, bits(beam)) for score, total, reason, beam in reply.beams]
    return reply.tokens, reply.reason, rows, beams


def observed(worker, requests):
    replies = dict(zip(requests, run(worker, list(requests.values())), strict=True))
    assert {reply.reason for reply in replies.values()} <= {"length", "stop"}, replies
    digests = {name: digest(bits(reply)) for name, reply in replies.items()}
    return {"fingerprint": worker.ready.fingerprint} | digests


@pytest.mark.parametrize("weight_type", WEIGHT_TYPES)
@pytest.mark.parametrize("name", CONFIGS)
def test_a_tiny_model_has_its_released_fingerprint_and_bits(tmp_path, name, weight_type):
    # Attention rescales at position 128, and the longest sliding window is 130.
    requests = sampled(END_ID, long=150)
    if weight_type == "BF16" and name in {"llama-llama3-tied", "qwen3"}:
        requests |= constrained(END_ID)
    worker = make_worker(write_checkpoint(tmp_path, name, weight_type))
    PINS.hold(f"{name} {weight_type}", observed(worker, requests))


def test_a_narrowed_worker_has_its_released_fingerprint_and_bits(tmp_path):
    worker = make_worker(write_checkpoint(tmp_path), context=160, kv_tokens=256, slots=4, step_tokens=7)
    PINS.hold("narrowed", observed(worker, sampled(END_ID, long=150)))


@pytest.mark.parametrize("compute_type", ["float32", "bfloat16", "float16"])
def test_the_cuda_back_end_has_its_released_fingerprint(tmp_path, monkeypatch, compute_type):
    triton = pytest.importorskip("triton")
    if not triton.knobs.runtime.interpret:
        pytest.skip("a GPU's architecture is part of the fingerprint")
    pytest.importorskip("tests.support.interpreter").use_interpreter()
    monkeypatch.setattr(triton, "__version__", "3.7.0")  # and so is this
    worker = make_worker(write_checkpoint(tmp_path, "gpt2"), open_backend("cuda", compute_type, 1))
    PINS.hold(f"CUDA {compute_type}", worker.ready.fingerprint)


def test_gpt2_has_its_released_fingerprint_and_bits():
    worker = make_worker("openai-community/gpt2")
    PINS.hold("GPT-2", observed(worker, sampled(50256, long=20) | constrained(50256)))


def test_smollm2_has_its_released_fingerprint_and_bits():
    worker = make_worker("HuggingFaceTB/SmolLM2-135M-Instruct")
    PINS.hold("SmolLM2", observed(worker, sampled(2, long=20) | constrained(2)))

    sampling = {"seed": 7, "temperature": 0.9, "top_k": 500, "top_p": 0.95, "min_p": 1e-4}
    sampling |= {"repetition_penalty": 1.1, "logprobs": 5, "mode": "processed", "prompt_logprobs": 5}
    reply = ask(worker, range(500, 650), 16, **sampling)
    values = [(s.logprob, s.rank, s.top_ids, s.top_logprobs) for s in reply.prompt_scores + reply.scores]
    found = hashlib.sha256(repr((reply.tokens, values)).encode()).hexdigest()[:16]
    assert (worker.ready.fingerprint, found) == ("6a22e3e44cd2ddb8", "ac38b7d0551d77e4")
