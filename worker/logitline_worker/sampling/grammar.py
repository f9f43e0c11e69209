"""Structured output: llguidance says which tokens may follow the output so far."""

from functools import cached_property

import llguidance
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from logitline_protocol.lines import Specials
from logitline_protocol.vocabulary import token_bytes
from logitline_worker.sampling.pick import SlotError


class Vocabulary:
    """What the worker knows of tokens' text. It is read on first use, since few requests need it."""

    def __init__(self, tokenizer_json: str, size: int, end_ids: list[int]) -> None:
        self._json, self.size, self._end_ids = tokenizer_json, size, end_ids

    @cached_property
    def spelled(self) -> dict[Specials, list[bytes]]:
        """What each id adds to a reply's text, for each way to treat special tokens."""
        tokenizer = self._tokenizer()
        whole = token_bytes(tokenizer)
        whole += [b""] * (self.size - len(whole))
        plain = whole.copy()
        for token, added in tokenizer.get_added_tokens_decoder().items():
            if added.special:
                plain[token] = b""
        return {"skip": plain, "spell": whole}

    @cached_property
    def for_grammars(self) -> llguidance.LLTokenizer:
        ends = [end for end in self._end_ids if 0 <= end < self.size]
        return llguidance.LLTokenizer(self._tokenizer().to_str(), self.size, ends or None)

    def _tokenizer(self) -> Tokenizer:
        try:
            tokenizer: Tokenizer = Tokenizer.from_str(self._json)
        except Exception as error:  # tokenizers raises nothing more specific
            raise SlotError("invalid", f"the model's tokenizer.json cannot be read: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


class Grammar:
    """Its answers depend only on the output passed in; the matcher is moved there as needed."""

    def __init__(self, compiled: llguidance.LLMatcher, vocabulary: int) -> None:
        """`compiled` is shared between requests, and only ever copied."""
        self._compiled, self._words = compiled, -(-vocabulary // 32)
        self._matcher: llguidance.LLMatcher | None = None
        self._consumed: list[int] = []

    def mask(self, output: list[int]) -> NDArray[np.int32]:
        matcher = self._matcher_after(output)
        mask = matcher.compute_bitmask()
        if failure := failure_of(matcher, "the grammar cannot go on"):
            raise failure
        return np.frombuffer(mask, np.int32)[: self._words]

    def _matcher_after(self, output: list[int]) -> llguidance.LLMatcher:
        # A matcher never leaves its error state, and it may only have been a draft that led there.
        if self._matcher is None or self._matcher.is_error():
            self._matcher, self._consumed = self._compiled.deep_copy(), []
        shared = min(len(output), len(self._consumed))
        while output[:shared] != self._consumed[:shared]:
            shared -= 1
        if shared < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - shared)
        self._matcher.consume_tokens(output[shared:])
        self._consumed = output
        return self._matcher


def failure_of(matcher: llguidance.LLMatcher, problem: str) -> SlotError | None:
    if not matcher.is_error():
        return None
    return SlotError("grammar", f"{problem}: {' '.join(matcher.get_error().split())[:500]}")
