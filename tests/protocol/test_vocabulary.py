import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from logitline_protocol.vocabulary import token_bytes
from tests.support.tokenizers import sentencepiece_tokenizer

TEXT = "ab é\t🦊 日本語\n\xa0\xad\x7f ÿ ▁"


def spelled(tokenizer, text):
    table = token_bytes(tokenizer)
    return b"".join(table[token] for token in tokenizer.encode(text).ids)


@pytest.mark.parametrize("added", ["", "<é x>"])
def test_byte_level_tokens_spell_their_text(added):
    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    tokenizer.add_tokens(["<é x>"])
    text = f"{TEXT}{added}<|endoftext|>"
    assert spelled(tokenizer, text) == text.encode()
    assert sorted(token_bytes(tokenizer)[:256]) == [bytes([byte]) for byte in range(256)]


def test_sentencepiece_tokens_spell_their_text_with_its_leading_space():
    assert spelled(sentencepiece_tokenizer(), TEXT[:-2]) == f"<s> {TEXT[:-2]}".encode()
