"""The largest requests that the default limits allow on SmolLM2."""

import json
import random

from logitline.limits import Limits

LIMITS = Limits()
CONTEXT, VOCABULARY, TOP, TEXT = 8192, 49_152, 1024, 2**19
LONG = CONTEXT - 64
_WORDS = "ferry pier island winter ticket harbour lower gate wind".split()  # noqa: SIM905

# The first four are sizes, which share the limits on a body and a reply. The others are fields.
AXES = {
    "prompts": {},
    "context": {},
    "n": {"n": LIMITS.max_n},
    "output": {},
    "beams": {"n": LIMITS.max_n, "use_beam_search": True},
    "top": {"logprobs": TOP},
    "prompt top": {"prompt_logprobs": TOP},
    "named": {"logprob_token_ids": list(range(LIMITS.max_named_ids))},
    "echo": {"echo": True, "return_token_ids": True},
    "bias": {"logit_bias": {str(token): token / 1e5 for token in range(VOCABULARY)}, "presence_penalty": 0.1},
    "allowed": {"allowed_token_ids": list(range(VOCABULARY))},
    "stop ids": {"stop_token_ids": list(range(VOCABULARY - 1))},
    "stops": {"stop": [" " + f"{n:04}" * 255 for n in range(LIMITS.max_stop_strings)]},
    "grammar": {"structured_outputs": {"choice": [f"{n} " + "word " * 50 for n in range(2000)]}},
}
CONFLICTS = [{"beams", other} for other in ("n", "bias", "allowed", "grammar")] + [{"stop ids", "grammar"}]
CONFLICTS += [{"output", "grammar"}, {"beams", "stop ids"}]  # `min_tokens` would leave no token to draw


def ids(count, seed=0):
    return random.Random(seed).choices(range(1000, 10_000), k=count)


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


def request_for(names):
    """The path and the body."""
    body = {key: value for name in names for key, value in AXES[name].items()}
    n = body.get("n", 1)
    length = LONG if "context" in names else 4
    prompts = min(LIMITS.max_prompts, LIMITS.max_sequences // n) if "prompts" in names else 1
    prompts = min(prompts, LIMITS.max_body_bytes // (5 * length + 3))
    output = CONTEXT - length if "output" in names else 4
    named = len(body.get("logprob_token_ids", ()))
    output_width = 1 + body.get("logprobs", 0) + named if named or "logprobs" in body else 0
    prompt_width = 1 + TOP + named if "prompt_logprobs" in body else output_width or 1
    prompt_width *= "prompt_logprobs" in body or "echo" in body

    def is_too_much():
        return prompts * n * (length * prompt_width + output * output_width) > LIMITS.max_logprob_values

    while is_too_much():
        if output > 4 or length > 4:
            output, length = max(output - 1, 4), max(length - 1, 4)
        else:
            prompts -= 1
    body |= {"prompt": [ids(length, seed) for seed in range(prompts)], "max_tokens": output, "seed": 1}
    return "/v1/completions", body | {"min_tokens": output}


def _generate(**fields):
    return "/generate", {"input_ids": [[token] for token in ids(LIMITS.max_prompts)], **fields}


def _decisions(text, questions, options):
    choices = [{"value": f"option number {n}"} for n in range(options)]
    question = {"type": "choice", "choices": choices}
    asked = [question | {"instructions": f"Question {n}?"} for n in range(questions)]
    return "/v1/decisions", {"input": text, "questions": asked}


def _score(query, items, labels):
    return "/v1/score", {"query": query, "items": items, "label_token_ids": labels}


def _chat(**fields):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": words(100)}], **fields}


_ONE = {"max_new_tokens": 1}
_BIASES = LIMITS.max_json_items // LIMITS.max_prompts - 5
OTHER_ROUTES = {
    "text prompts": lambda: ("/v1/completions", {"prompt": [words(2500, seed) for seed in range(2048)]}),
    "one-digit prompts": lambda: ("/v1/completions", {"prompt": [[7] * LONG] * 2048, "max_tokens": 1}),
    "packed prompt top + context": lambda: (
        "/v1/completions",
        request_for(["prompt top", "context"])[1] | {"prompt_logprobs_format": "base64"},
    ),
    "generate: prompts + bias": lambda: _generate(
        sampling_params=_ONE | {"logit_bias": AXES["bias"]["logit_bias"]}
    ),
    "generate: a bias each": lambda: _generate(
        sampling_params=[
            _ONE | {"logit_bias": dict.fromkeys(range(n, n + _BIASES), 0.5)} for n in range(2048)
        ]
    ),
    "generate: prompts + schema": lambda: _generate(
        sampling_params=_ONE | {"json_schema": json.dumps({"enum": [words(2000, n) for n in range(40)]})}
    ),
    "generate: stream + top": lambda: (
        "/generate",
        {"text": "A", "stream": True, "return_logprob": True, "top_logprobs_num": TOP}
        | {"sampling_params": {"max_new_tokens": 100, "ignore_eos": True}},
    ),
    "heavy regex + n": lambda: (
        "/v1/completions",
        {"prompt": "A story:", "n": LIMITS.max_n, "min_tokens": 100, "max_tokens": 100}
        | {"structured_outputs": {"regex": "([a-z]{1,8} ?){1,300}"}},
    ),
    "generate: a regex each": lambda: _generate(
        sampling_params=[_ONE | {"regex": ".?" * (8000 - n)} for n in range(LIMITS.max_prompts)]
    ),
    "chat: n + top": lambda: _chat(n=LIMITS.max_n, logprobs=True, top_logprobs=TOP),
    "chat: n + prompt top": lambda: _chat(n=LIMITS.max_n, max_tokens=1, prompt_logprobs=200),
    "score: ids query + items": lambda: _score(ids(LONG), [[token] for token in ids(2048)], [[5, 6]] * 4),
    "score: text query + items": lambda: _score(
        words(6000), [words(3, n) for n in range(2048)], [[5, 6]] * 4
    ),
    "score: items + labels": lambda: _score([5], [[token] for token in ids(2048)], list(range(1024))),
    "decisions: input + questions": lambda: _decisions(words(6000), 400, 20),
    "decisions: input + options": lambda: _decisions(words(4000), 32, 255),
    "tokenize": lambda: ("/tokenize", {"prompt": words(150_000)}),
    "detokenize": lambda: ("/detokenize", {"tokens": ids(10**6)}),
}
