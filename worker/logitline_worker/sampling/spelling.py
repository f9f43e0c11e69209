"""The text of each id. Grammar processes read it too, so this imports nothing that needs torch."""

from typing import NamedTuple

from tokenizers import Tokenizer

from logitline_protocol.lines import Specials
from logitline_protocol.vocabulary import token_bytes


class Spelling(NamedTuple):
    texts: dict[Specials, list[bytes]]  # what each id adds to a reply, for each way to treat special tokens
    specials: dict[str, int]
    added: dict[str, int]  # the special tokens too


def read_spelling(tokenizer_json: str, size: int) -> Spelling:
    """For at least `size` ids. Raises ValueError."""
    try:
        tokenizer = Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # tokenizers raises nothing more specific
        raise ValueError(f"the model's tokenizer.json cannot be read: {error}") from None
    added = tokenizer.get_added_tokens_decoder()
    specials = {entry.content: token for token, entry in added.items() if entry.special}
    whole = token_bytes(tokenizer)
    whole += [b""] * (size - len(whole))
    plain = whole.copy()
    for token in specials.values():
        plain[token] = b""
    return Spelling(
        {"skip": plain, "spell": whole}, specials, {entry.content: token for token, entry in added.items()}
    )
