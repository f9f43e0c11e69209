"""transformers in float64, which says what a checkpoint means, and the graph of that checkpoint."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from logitline_worker.backends.reference import evaluate
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.models.registry import build, read_family

# A process's first call into torch's vector maths must be on one thread. Where two threads make it
# together, one of them sometimes computes cosines that are off by 1.5e-4.
torch.ones(1).cos()


def load_oracle(model, auto_class=AutoModelForCausalLM):
    """Only the eager attention has sinks and bounded scores, and only the eager experts take float64."""
    loaded, found = auto_class.from_pretrained(
        model,
        dtype=torch.float64,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(found.values()), found  # no tensor is missing, unexpected or of another shape
    return loaded


def oracle_logprobs(oracle, ids):
    with torch.no_grad():
        return oracle(input_ids=torch.tensor([ids]), use_cache=False).logits[0].double().log_softmax(-1)


def assert_close_to(oracle, prompt, reply, tolerance):
    """The reply has the top 5 at each position of its prompt and its output."""
    ids = prompt + reply.tokens
    found = reply.prompt_scores + reply.scores
    assert len(found) == len(ids) - 1
    for row, token, scores in zip(oracle_logprobs(oracle, ids), ids[1:], found, strict=False):
        assert scores.logprob == pytest.approx(row[token].item(), abs=tolerance)
        assert scores.top_logprobs == pytest.approx(row.topk(5).values.tolist(), abs=tolerance)
        assert scores.top_logprobs == pytest.approx(row[scores.top_ids].tolist(), abs=tolerance)


def graph_logprobs(model, ids, context=None):
    """By the reference back end, which needs no kernels."""
    checkpoint = Checkpoint(str(model), print)
    decoder = read_family(checkpoint.config, context)
    with checkpoint.tensors(decoder.tensor_name) as weights:
        return evaluate(build(decoder, weights), ids).log_softmax(-1)
