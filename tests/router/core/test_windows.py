import random
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, pre_tokenizers

from logitline.config import DEFAULT_MODEL
from logitline.core import windows
from logitline.core.windows import TooManyTokens, Windows
from logitline.errors import RequestError
from tests.support.tokenizers import sentencepiece_tokenizer

PROSE = (Path(__file__).parents[3] / "LICENSE").read_text()
# SmolLM2 has no token for the last one, and drops it.
RUNS = ["a", "ab", " ", "\n", " \n", "7", "=", "🦊", "<|endoftext|>", "\x04"]


class Watched:
    def __init__(self, backend):
        self.backend, self.lengths = backend, []

    def encode_batch(self, texts, **options):
        self.lengths += map(len, texts)
        return self.backend.encode_batch(texts, **options)


@pytest.fixture(scope="module")
def smol():
    return Tokenizer.from_file(hf_hub_download(DEFAULT_MODEL, "tokenizer.json"))


def counting_digits():
    """As Llama 3 does, it takes digits in threes, and whitespace up to its last line break."""
    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\d{1,3}|\s*\n|\s+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    return tokenizer


@pytest.mark.parametrize("make", [None, counting_digits, sentencepiece_tokenizer])
def test_windows_give_the_ids_of_the_whole_text(smol, make, monkeypatch):
    monkeypatch.setattr(windows, "_WINDOW", 2500)
    backend, draw = make() if make else smol, random.Random(0)
    for _ in range(3):
        parts = [run * draw.randrange(2500 // len(run)) for run in RUNS] + [PROSE[:1500], PROSE[-1500:]]
        text = "".join(draw.sample(parts, len(parts)))
        encoder = Windows(backend, remember=True)
        texts = [text, text + "s too", text[: -draw.randrange(1, 2000)] + "\n?"]
        results = [encoder.encode(each) for each in texts]
        assert results == [backend.encode(each, add_special_tokens=False).ids for each in texts]


def test_a_dropped_character_does_not_shift_a_seam(smol):
    text = "x" + " a" * 6000 + "\x04" * 3 + "=" * 9000 + " end"
    assert Windows(smol).encode(text) == smol.encode(text).ids


def test_no_call_holds_much_text_and_a_shared_start_is_tokenized_once(smol):
    watched, text = Watched(smol), PROSE * 8
    encoder = Windows(watched, remember=True)
    for number in range(20):
        encoder.encode(f"{text} Question {number}")
    assert max(watched.lengths) < len(text) / 4
    assert sum(watched.lengths) < 2 * len(text)


def test_it_stops_at_a_bound_and_where_no_window_can_start(smol):
    with pytest.raises(TooManyTokens):
        Windows(smol).encode("7" * 50_000, most=100)
    with pytest.raises(RequestError, match="cannot be tokenized in parts"):
        Windows(smol).encode("\x04" * 100_000)
