"""Every token's bytes, text and label, computed once so that no reply pays for them."""

from contextlib import suppress

from tokenizers import Tokenizer

from logitline_protocol.vocabulary import token_bytes


class Labels(dict[int, str]):
    """A distinct name for every id. A model may have more ids than its tokenizer has tokens."""

    def __missing__(self, token: int) -> str:
        return f"token_id:{token}"


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pieces = token_bytes(tokenizer)
        self.size = len(self._pieces)
        self.longest = max(map(len, self._pieces))
        self.special = frozenset(
            token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special
        )
        self.special_names = {self._pieces[token].decode(): token for token in sorted(self.special)}
        self.texts: dict[int, str] = {}  # of the tokens that are whole characters
        for token, piece in enumerate(self._pieces):
            with suppress(UnicodeDecodeError):
                self.texts[token] = piece.decode()
        self.labels = self._distinct_labels()

    def piece(self, token: int) -> bytes:
        return self._pieces[token] if token < len(self._pieces) else b""

    def _distinct_labels(self) -> Labels:
        labels = Labels()
        taken = {""}
        # SentencePiece has both "A" and <0x41>. Its byte tokens come first, and give way.
        for token in reversed(range(len(self._pieces))):
            label = self.texts.get(token, "")
            if label in taken and self._pieces[token]:
                label = "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._pieces[token])
            if label not in taken:
                labels[token] = label
                taken.add(label)
        return labels
