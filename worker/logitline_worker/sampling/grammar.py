"""Structured output: llguidance says which tokens may follow the output so far."""

from functools import cached_property
from pathlib import Path

import llguidance
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from logitline_protocol.lines import GrammarKind
from logitline_protocol.vocabulary import token_bytes
from logitline_worker.sampling.pick import SlotError

# With unbounded white space between JSON tokens, a weak model never gets to the end.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Vocabulary:
    """What the worker knows of tokens' text. It is read on first use, since few requests need it."""

    def __init__(self, tokenizer_file: Path, size: int, end_ids: list[int]) -> None:
        self._file, self.size, self._end_ids = tokenizer_file, size, end_ids

    @cached_property
    def spelled(self) -> list[bytes]:
        """What each id adds to a reply's text. A special token adds nothing."""
        tokenizer = self._tokenizer()
        table = token_bytes(tokenizer)
        for token, added in tokenizer.get_added_tokens_decoder().items():
            if added.special:
                table[token] = b""
        return table + [b""] * (self.size - len(table))

    @cached_property
    def for_grammars(self) -> llguidance.LLTokenizer:
        ends = [end for end in self._end_ids if 0 <= end < self.size]
        return llguidance.LLTokenizer(self._tokenizer().to_str(), self.size, ends or None)

    def _tokenizer(self) -> Tokenizer:
        try:
            tokenizer: Tokenizer = Tokenizer.from_file(str(self._file))
        except Exception as error:  # tokenizers raises nothing more specific
            raise SlotError("invalid", f"the model's tokenizer.json cannot be read: {error}") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


class Grammar:
    """Its answers depend only on the output passed in; the matcher is moved there as needed."""

    def __init__(self, kind: GrammarKind, source: str, vocabulary: Vocabulary) -> None:
        try:
            if kind == "json_schema":
                grammar = llguidance.LLMatcher.grammar_from_json_schema(
                    source, defaults={"whitespace_pattern": _JSON_WHITESPACE}
                )
            else:
                grammar = llguidance.grammar_from(kind, source)
            self._matcher = llguidance.LLMatcher(
                vocabulary.for_grammars, grammar, log_level=0, limits=_LIMITS
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise SlotError("grammar", f"the {kind} cannot be compiled: {error}") from None
        self._check(f"the {kind} cannot be compiled")
        self._words = -(-vocabulary.size // 32)
        self._consumed: list[int] = []

    def mask(self, output: list[int]) -> NDArray[np.int32]:
        self._move_to(output)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._words]
        self._check("the grammar cannot go on")
        return mask

    def viable(self, output: list[int], draft: list[int]) -> list[int]:
        self._move_to(output)
        return draft[: self._matcher.validate_tokens(draft)]

    def _move_to(self, output: list[int]) -> None:
        shared = min(len(output), len(self._consumed))
        while output[:shared] != self._consumed[:shared]:
            shared -= 1
        if shared < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - shared)
        self._matcher.consume_tokens(output[shared:])
        self._consumed = output
        self._check("the output does not fit the grammar")

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            raise SlotError("grammar", f"{problem}: {' '.join(self._matcher.get_error().split())[:500]}")
