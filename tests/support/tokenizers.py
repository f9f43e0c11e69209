"""A small SentencePiece-style tokenizer, with byte fallback and a BOS, as Llama 2 and Mistral have."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

PIECES = [
    "<unk>",
    "<s>",
    "</s>",
    *(f"<0x{byte:02X}>" for byte in range(256)),
    "▁",
    "a",
    "b",
    "é",
    "▁a",
    "▁ab",
]


def sentencepiece_tokenizer():
    vocabulary = {piece: token for token, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(PIECES[:3])
    return tokenizer


def ids_of(*pieces):
    return [PIECES.index(piece) for piece in pieces]
