"""`logitline score` and `compare` against transformers on published weights, for `make test-models`."""

import json
import math
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from logitline.config import DEFAULT_MODEL
from logitline_protocol.files import Files
from tests.support.adapters import write_adapter
from tests.support.gguf_files import convert, write_gguf
from tests.support.oracle import load_oracle, oracle_logprobs
from tests.support.scoring import lines_of
from tests.support.server import LOGITLINE

GPT2 = "openai-community/gpt2"
PROSE = (Path(__file__).parents[2] / "docs/exactness.md").read_text()


def report_of(*arguments):
    return json.loads(subprocess.check_output([*LOGITLINE, *map(str, arguments), "--json"]))


@pytest.mark.parametrize(("window", "stride"), [(1024, 512), (256, 256)])
def test_a_strided_perplexity_is_that_of_transformers(tmp_path, window, stride):
    text = PROSE[:6000]
    (source := tmp_path / "in.jsonl").write_bytes(lines_of({"text": text}))
    flags = ["--model", GPT2, "--stride", stride, *(["--window", window] if window < 1024 else [])]
    summary = report_of("score", source, tmp_path / "out.jsonl", *flags)

    model = AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(GPT2)(text, return_tensors="pt").input_ids
    loss = counted = done = begin = 0
    while done < ids.shape[1]:
        seen = ids[:, begin : begin + window]
        labels = seen.clone()
        labels[:, : done - begin] = -100
        count = int((labels[:, 1:] != -100).sum())
        with torch.no_grad():
            loss += model(seen, labels=labels).loss.item() * count
        counted, done, begin = counted + count, begin + seen.shape[1], begin + stride
    print(f"\n{counted} tokens: {summary['perplexity']:.5f}, and transformers {math.exp(loss / counted):.5f}")
    assert ids.shape[1] > 1024 and summary["tokens"] == counted
    assert summary["perplexity"] == pytest.approx(math.exp(loss / counted), rel=1e-4)


@pytest.mark.parametrize("change", ["Q4_0", "adapter"])
def test_kl_is_a_close_lower_bound_of_the_dense_one_in_float64(tmp_path, change):
    texts = [line for line in PROSE.split("\n\n") if line[0].isalpha() and len(line) > 200][:4]
    (source := tmp_path / "in.jsonl").write_bytes(lines_of(*({"text": text} for text in texts)))
    tokenizer, base = AutoTokenizer.from_pretrained(DEFAULT_MODEL), load_oracle(DEFAULT_MODEL)
    rows = [tokenizer(text).input_ids for text in texts]

    def logprobs(oracle):
        return torch.cat([oracle_logprobs(oracle, ids)[:-1] for ids in rows])

    before = logprobs(base)
    if change == "adapter":
        from peft import PeftModel

        other = write_adapter(tmp_path / "adapter", DEFAULT_MODEL, only="v_proj", strength=0.1)
        after = logprobs(PeftModel.from_pretrained(base, other).double())
    else:
        metadata, tensors = convert(Files(DEFAULT_MODEL).find("model.safetensors").parent)
        other = write_gguf(
            tmp_path / "model.gguf", metadata | {"tokenizer.ggml.pre": "smollm"}, tensors, change
        )
        after = logprobs(
            AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=other.name, dtype=torch.float32).double()
        )
    dense = (before.exp() * (before - after)).sum(-1)
    own = range(len(dense)), [token for ids in rows for token in ids[1:]]

    for k in 256, 1024:
        output = tmp_path / f"{k}.jsonl"
        report = report_of("compare", DEFAULT_MODEL, other, source, "--top-k", k, "--output", output)
        found = torch.tensor([kl for line in output.open() for kl in json.loads(line)["compared"]["kl"]])
        share = report["kl"]["mean"] / dense.mean().item()
        print(f"\n{change}, top {k}, {len(dense)} tokens: {share:.3f} of {dense.mean():.4f}")
        assert 1 - 2.5 * report["kl"]["tail"] < share < 1
        assert (found <= dense * 1.01 + 1e-5).all()
        assert report["perplexity_change"] == pytest.approx(
            (before - after)[own].mean().expm1().item(), abs=1e-3
        )
        agreement = (before.argmax(-1) == after.argmax(-1)).double().mean().item()
        assert report["top1_agreement"] == pytest.approx(agreement, abs=0.01)
