"""Seeded requests of every kind. Run as a module, it prints a digest of their replies on a model."""

import hashlib
import random
import sys

from tests.support.tiny_model import END_ID, VOCABULARY
from tests.support.worker import make_worker, request, run


class Sharpen:
    def __call__(self, logits, params):
        logits[0, params[0]["__req__"].origin_input_ids[0]] += len(params[0]["__req__"].output_ids) / 4
        return logits * params[0]["factor"]


PROCESSORS = {"sharpen": Sharpen}
_SAMPLING = [
    {"temperature": 0},
    {"temperature": 0.05},
    {"temperature": 0.7, "top_p": 0.8},
    {"top_k": 9, "min_p": 0.05},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2, "bias": ((7, 3.0),)},
    {"allowed": (END_ID, 5, 9), "stop_ids": (END_ID,), "min_tokens": 14},
    {"processor": "sharpen", "processor_params": '{"factor": 1.5}'},
    {"grammar_kind": "regex", "grammar": "(ab|the [0-9])+", "stop_ids": (END_ID,), "min_tokens": 9},
    {"beams": 3, "stop_ids": (END_ID,)},
]


def mixed_requests(seed, count=18):
    """Their prompts branch off two stems at any position, so that they share full and partial pages."""
    rng = random.Random(seed)
    stems = [rng.choices(range(VOCABULARY), k=170) for _ in range(2)]
    requests = []
    for index in range(count):
        prompt = rng.choice(stems)[: rng.randint(1, 170)] + rng.choices(
            range(VOCABULARY), k=rng.choice([0, 1, 9])
        )
        params = dict(_SAMPLING[index % len(_SAMPLING)], seed=rng.randrange(100))
        if rng.random() < 0.8:
            mode = "raw" if "beams" in params else rng.choice(["raw", "scaled", "processed"])
            params |= {"logprobs": rng.choice([0, 1, 5]), "mode": mode, "ids": rng.choice([(), (3, 300)])}
        if rng.random() < 0.5:
            params |= {
                "prompt_logprobs": rng.choice([1, 1, 40]),
                "prompt_start": rng.choice([1, len(prompt)]),
            }
            params["prompt_mode"] = "raw" if "beams" in params else rng.choice(["raw", "scaled"])
        requests.append(
            request(prompt, rng.choice([3, 9] if "beams" in params else [0, 1, 12, 40]), **params)
        )
    return requests


def digest(model):
    replies = run(make_worker(model, processors=PROCESSORS), mixed_requests(0))
    covered = [(r.tokens, r.scores, r.prompt_scores, r.beams, r.reason) for r in replies]
    return hashlib.sha256(repr(covered).encode()).hexdigest()


if __name__ == "__main__":
    print(*map(digest, sys.argv[1:]))
