"""The rate of top-100 prompt logprobs as packed arrays, as a share of the top-1 scoring rate.

python -m benchmarks.serving.distillation
"""

import json
import statistics

import typer

from benchmarks.serving.load import seconds_for
from logitline.config import DEFAULT_MODEL
from tests.support.server import serve

TOP_1 = {"echo": True, "logprobs": 1}
PACKED = {
    "prompt_logprobs": 100,
    "prompt_logprobs_format": "base64",
    "logprobs_mode": "scaled",
    "temperature": 2,
}


def tokens_per_second(server, options, prompts, length):
    return prompts * length / seconds_for(server, prompts, length, 0, **options)


def main(model: str = DEFAULT_MODEL, prompts: int = 2, length: int = 512, rounds: int = 11):
    with serve({"model": model}) as server:
        tokens_per_second(server, PACKED, 1, length)
        pairs = [
            [tokens_per_second(server, kind, prompts, length) for kind in (TOP_1, PACKED)]
            for _ in range(rounds)
        ]
    top_1, packed = (round(statistics.median(rates)) for rates in zip(*pairs, strict=True))
    shares = sorted(round(second / first, 3) for first, second in pairs)
    print(
        json.dumps(
            {"top_1": top_1, "packed_top_100": packed, "share": statistics.median(shares), "shares": shares}
        )
    )


if __name__ == "__main__":
    typer.run(main)
