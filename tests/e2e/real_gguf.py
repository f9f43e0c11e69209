"""Published weights and tokenizers as GGUF files. `make test-models` runs this file."""

import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM

from logitline.config import DEFAULT_MODEL
from logitline_protocol.files import Files
from tests.e2e.real_weights import TEXT, answer, complete
from tests.support.gguf_files import assert_same_tokenizer, convert, write_gguf
from tests.support.oracle import oracle_logprobs
from tests.support.server import serve


@pytest.mark.parametrize(
    ("model", "pre"),
    [
        ("EleutherAI/pythia-160m", "olmo"),
        ("ibm-granite/granite-4.0-350m", "dbrx"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact"),
    ],
)
def test_ids_and_digest_are_those_of_the_original_tokenizer(tmp_path, model, pre):
    assert_same_tokenizer(model, pre, tmp_path)


def test_a_quantized_model_chats_and_agrees_with_transformers_reading_of_the_file(tmp_path):
    source = Files(DEFAULT_MODEL)
    source.find("tokenizer.json")
    metadata, tensors = convert(source.find("model.safetensors").parent)
    metadata |= {
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.chat_template": source.json("tokenizer_config.json", dict)["chat_template"],
    }
    file = write_gguf(tmp_path / "model.gguf", metadata, tensors, "Q4_0")
    with serve({"model": file, "replicas": [{"kv_tokens": 2048, "dtype": "int16"}]}) as server:
        scored = complete(server, TEXT, max_tokens=0, echo=True)
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        [chat] = answer(server, "/v1/chat/completions", messages=messages, temperature=0)["choices"]
    assert ("Paris" in chat["message"]["content"], chat["finish_reason"]) == (True, "stop")
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32).double()
    ids, found = scored["prompt_token_ids"], scored["logprobs"]["token_logprobs"][1:]
    expected = oracle_logprobs(oracle, ids)[range(len(ids) - 1), ids[1:]].tolist()
    assert statistics.mean(abs(ours - theirs) for ours, theirs in zip(found, expected, strict=True)) < 1e-3
