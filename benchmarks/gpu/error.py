"""The error of a compute type's logprobs against transformers in float64, on a real model.

python -m benchmarks.gpu.error [--model MODEL] [--dtype TYPE]
Without a GPU: TRITON_INTERPRET=1 python -m tests.support.interpreter benchmarks.gpu.error
"""

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from logitline_protocol.options import exit_on_setup_error
from logitline_worker.backends.cuda.backend import CudaBackend
from logitline_worker.progress import report
from tests.support.worker import ask, make_worker

TEXT = (
    "The lighthouse keeper climbed 112 steps each evening to trim the wick. In winter the supply boat came "
    "only twice, so she kept a ledger of oil, flour and candles. If the lamp burns 3 litres a night and a "
    "barrel holds 159 litres, one barrel lasts 53 nights. Her nephew wrote it as a program:\n\n"
    "def nights(litres, rate=3):\n    return litres // rate\n\n"
    "She was not impressed, but she copied it into the ledger anyway."
)


def logprob_errors(model, backend, ids):
    """Of each id after the first, and of the five likeliest tokens in its place."""
    worker = make_worker(model, backend, kv_tokens=len(ids) + 64)
    found = ask(worker, ids, 0, prompt_logprobs=5).prompt_scores
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64)(torch.tensor([ids])).logits
    errors = [
        torch.tensor([scores.logprob, *scores.top_logprobs]) - row[[token, *scores.top_ids]]
        for row, token, scores in zip(logits[0, :-1].log_softmax(-1), ids[1:], found, strict=True)
    ]
    return torch.cat(errors).abs()


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", dtype: str = "bfloat16", device: str = "cuda"):
    with exit_on_setup_error():
        backend = CudaBackend(device, dtype, report)
        ids = AutoTokenizer.from_pretrained(model)(TEXT)["input_ids"]
        errors = logprob_errors(model, backend, ids)
    print(
        f"{backend.identity}: {len(ids)} tokens, mean error {errors.mean():.1e}, largest {errors.max():.1e}"
    )


if __name__ == "__main__":
    typer.run(main)
