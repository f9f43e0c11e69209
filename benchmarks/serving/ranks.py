"""A replica of several ranks beside one process on the same cores: speed, memory, and that the bits agree.

python -m benchmarks.serving.ranks MODEL [--size 2]

For the 1.5B shape, write MODEL with benchmarks.serving.random_qwen.
"""

import time

import typer

from benchmarks.serving.load import complete, memory_bytes, seconds_for
from tests.support.server import ranks_of, serve

PROMPT_TOKENS, NEW_TOKENS, STREAMS = 256, 16, 16


def measure(model, size, rounds):
    """The best of some rounds. Drafts are off, since a random model repeats itself."""
    start = time.perf_counter()
    with serve({"model": model, "replicas": [{"tensor_parallel": size, "speculation": False}]}) as server:
        print(f"{size} ranks: ready in {time.perf_counter() - start:.0f} s")
        reply = complete(server, {"prompt": [5, 6, 7], "max_tokens": 4, "seed": 1, "logprobs": 5})

        def rate(tokens, *load):
            return tokens / min(seconds_for(server, *load) for _ in range(rounds))

        rates = {
            "one stream": rate(NEW_TOKENS, 1, 1, NEW_TOKENS),
            f"{STREAMS} streams": rate(STREAMS * NEW_TOKENS // 2, STREAMS, 1, NEW_TOKENS // 2),
            "a prompt": rate(PROMPT_TOKENS, 1, PROMPT_TOKENS, 1),
        }
        [replica] = server.serving()
        ranks = ranks_of(replica["pid"])
        sizes = {field: max(memory_bytes(rank, field) for rank in ranks) for field in ("RssAnon", "VmHWM")}
    return (replica["fingerprint"], reply["choices"]), rates, sizes


def main(model: str, size: int = 2, rounds: int = 2):
    (bits, rates, sizes), (split_bits, split_rates, split_sizes) = (
        measure(model, ranks, rounds) for ranks in (1, size)
    )
    print("the fingerprint and a reply are", "equal" if bits == split_bits else "DIFFERENT")
    for name, alone in rates.items():
        split = split_rates[name]
        print(f"{name}: {alone:.1f} tokens/s in one process, {split:.1f} in {size}: {split / alone:.2f}x")
    for name, field in ("resident memory", "RssAnon"), ("its peak, with mapped files", "VmHWM"):
        alone, split = sizes[field] / 1e6, split_sizes[field] / 1e6
        print(f"{name}: {alone:.0f} MB in one process, {split:.0f} in the largest rank: {split / alone:.0%}")


if __name__ == "__main__":
    typer.run(main)
