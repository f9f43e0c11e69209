"""From a request's source to an llguidance matcher."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from logitline_protocol.lines import GrammarKind
from logitline_worker.sampling.grammars.limits import LONGEST_REGEX, MASK_FUEL
from logitline_worker.sampling.grammars.schemas import advice, servable
from logitline_worker.sampling.spelling import read_spelling

# With unbounded white space between JSON tokens, a weak model never gets to the end.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"
# Forcing would spell out all text that has no alternative within one step: a gigabyte for a{1000000000}.
_UNFORCED = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @request'}
_LIMITS = LLParserLimits(step_lexer_fuel=MASK_FUEL, verbose_errors=False)
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')


@dataclass
class _Tokens:
    """A vocabulary as llguidance takes it. It adds an id for the end, and never allows an empty token."""

    tokens: list[bytes]
    eos_token_id = bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        raise NotImplementedError("only forcing tokenizes text")


class Compiler:
    def __init__(self, tokenizer_json: str, size: int, end_ids: list[int]) -> None:
        self._json, self.size, self.end_ids = tokenizer_json, size, end_ids
        try:
            # llguidance sets itself up in its first mask, which each fork would otherwise repeat.
            self.compile("regex", ".").compute_bitmask()
            self.end_ids = self.end_ids or LLTokenizer(tokenizer_json, size).eos_tokens
        except ValueError:
            pass  # each grammar is told, if it concerns them

    def compile(self, kind: GrammarKind, source: str) -> LLMatcher:
        """Raises ValueError."""
        texts = [source] if kind == "regex" else _JSON_STRING.findall(source)
        if any(len(text) > LONGEST_REGEX for text in texts):
            raise ValueError(f"a regex or string is too large: the limit is {LONGEST_REGEX} characters")
        try:
            matcher = self._matcher(kind, source)
            # Only now, so that a schema which llguidance takes as it is keeps its masks.
            if kind == "json_schema" and matcher.is_error():
                schema = json.loads(source)
                if (rewritten := servable(schema)) != schema:
                    matcher = self._matcher(kind, json.dumps(rewritten))
        except (TypeError, RecursionError) as error:
            raise ValueError(str(error)) from None
        if error_text := error_of(matcher):
            raise ValueError(advice(error_text) if kind == "json_schema" else error_text)
        return matcher

    def _matcher(self, kind: GrammarKind, source: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, _definition(kind, source), log_level=0, limits=_LIMITS)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Each of the model's ids is the text that the router gives it, and a special token has none."""
        tokens = read_spelling(self._json, self.size).texts["skip"]
        return LLTokenizer(TokenizerWrapper(_Tokens(tokens[: self.size])))


def error_of(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:500]


def _definition(kind: GrammarKind, source: str) -> str:
    if kind == "choice":
        # As one lexeme, because the parser takes at most 2,000 alternatives at a point.
        choices = msgspec.json.decode(source, type=Annotated[list[str], msgspec.Meta(min_length=1)])
        request = {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choices))}
    elif kind == "regex":
        [request] = json.loads(LLMatcher.grammar_from_regex(source))["grammars"]
    else:
        text = LLMatcher.grammar_from_json_schema(source, defaults={"whitespace_pattern": _JSON_WHITESPACE})
        [request] = json.loads(text)["grammars"]
    return json.dumps({"grammars": [_UNFORCED, request | {"name": "request"}]})
