"""From a request's source to an llguidance matcher."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from logitline_protocol.lines import GrammarKind
from logitline_worker.sampling.grammars.ebnf import lark_of
from logitline_worker.sampling.grammars.limits import LONGEST_REGEX, MASK_FUEL
from logitline_worker.sampling.grammars.references import References, literals_of
from logitline_worker.sampling.grammars.schemas import advice, servable
from logitline_worker.sampling.spelling import Spelling, read_spelling

# With unbounded white space between JSON tokens, a weak model never gets to the end.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"
# Forcing would spell out all text that has no alternative within one step: a gigabyte for a{1000000000}.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_UNFORCED = {"lark_grammar": f"{_NO_FORCING}\nstart: @request"}
_LIMITS = LLParserLimits(step_lexer_fuel=MASK_FUEL, verbose_errors=False)
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')

_Definition = dict[str, Any]  # one of the list of grammars that llguidance takes
_Parts = dict[str, tuple[GrammarKind, str]]


class Start(NamedTuple):
    """A grammar before any output."""

    matcher: LLMatcher
    stand_ins: dict[int, int]  # the ids that the matcher takes in the place of some of the model's


@dataclass
class _Tokens:
    """A vocabulary as llguidance takes it. It never allows an empty token as text."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        raise NotImplementedError("only forcing tokenizes text")


class Compiler:
    def __init__(self, tokenizer_json: str, size: int, end_ids: list[int]) -> None:
        self._json, self.size, self.end_ids = tokenizer_json, size, end_ids
        try:
            # llguidance sets itself up in its first mask, which each fork would otherwise repeat.
            self.compile("regex", ".").matcher.compute_bitmask()
            self.end_ids = self.end_ids or LLTokenizer(tokenizer_json, size).eos_tokens
        except ValueError:
            pass  # each grammar is told, if it concerns them

    def compile(self, kind: GrammarKind, source: str) -> Start:
        """Raises ValueError."""
        if kind == "composed":
            return self._composed(msgspec.json.decode(source, type=_Parts))
        stand_ins = self._references.named_in(source) if kind == "lark" else {}
        return Start(self._alone(kind, source, stand_ins)[1], stand_ins)

    def _composed(self, parts: _Parts) -> Start:
        if [kind for kind, _ in parts.values()][:1] != ["lark"]:
            raise ValueError("its first entry must be of the kind lark")
        stand_ins: dict[int, int] = {}
        for name, (kind, source) in parts.items():
            with _blaming(name):
                if kind == "composed":
                    raise ValueError("a part cannot itself be composed")
                if kind == "lark":
                    stand_ins |= self._references.named_in(source)
        (main, (_, lark)), *others = parts.items()
        definitions = []
        for name, (kind, source) in others:
            with _blaming(name):
                definitions.append(self._alone(kind, source, stand_ins)[0] | {"name": name})
        with _blaming(main):
            matcher = self._matcher(self._definition("lark", lark, stand_ins) | {"name": main}, *definitions)
            if error_text := error_of(matcher):
                raise ValueError(error_text)
        return Start(matcher, stand_ins)

    def _alone(
        self, kind: GrammarKind, source: str, stand_ins: dict[int, int]
    ) -> tuple[_Definition, LLMatcher]:
        def attempt(source: str) -> tuple[_Definition, LLMatcher]:
            definition = self._definition(kind, source, stand_ins)
            if kind == "lark":
                return definition, self._matcher(definition)
            return definition, self._matcher(_UNFORCED, definition | {"name": "request"})

        if kind == "ebnf":
            kind, source = "lark", lark_of(source)
        if kind != "lark":
            _check_lengths([source] if kind == "regex" else _JSON_STRING.findall(source))
        try:
            definition, matcher = attempt(source)
            # Only now, so that a schema which llguidance takes as it is keeps its masks.
            if kind == "json_schema" and matcher.is_error():
                schema = json.loads(source)
                if (rewritten := servable(schema)) != schema:
                    definition, matcher = attempt(json.dumps(rewritten))
        except (TypeError, RecursionError) as error:
            raise ValueError(str(error)) from None
        if error_text := error_of(matcher):
            raise ValueError(advice(error_text) if kind == "json_schema" else error_text)
        return definition, matcher

    def _definition(self, kind: GrammarKind, source: str, stand_ins: dict[int, int]) -> _Definition:
        if kind == "lark":
            _check_lengths(literals_of(source))
            # At the end, so that errors give the source's own line numbers.
            return {"lark_grammar": f"{self._references.rewrite(source, stand_ins)}\n{_NO_FORCING}"}
        if kind == "choice":
            # As one lexeme, because the parser takes at most 2,000 alternatives at a point.
            choices = msgspec.json.decode(source, type=Annotated[list[str], msgspec.Meta(min_length=1)])
            return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choices))}
        if kind == "regex":
            text = LLMatcher.grammar_from_regex(source)
        else:
            text = LLMatcher.grammar_from_json_schema(
                source, defaults={"whitespace_pattern": _JSON_WHITESPACE}
            )
        definition: _Definition = json.loads(text)["grammars"][0]
        return definition

    def _matcher(self, *definitions: _Definition) -> LLMatcher:
        return LLMatcher(self._tokenizer, json.dumps({"grammars": definitions}), log_level=0, limits=_LIMITS)

    @cached_property
    def _spelling(self) -> Spelling:
        return read_spelling(self._json, self.size)

    @cached_property
    def _references(self) -> References:
        return References(self._spelling, self.size)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """Each of the model's ids is the text that the router gives it, and a special token has none."""
        end_and_stand_ins = [b""] * (1 + len(self._references.stand_ins))
        tokens = self._spelling.texts["skip"][: self.size] + end_and_stand_ins
        return LLTokenizer(TokenizerWrapper(_Tokens(tokens, self.size)))


def error_of(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:500]


def _check_lengths(texts: list[str]) -> None:
    if any(len(text) > LONGEST_REGEX for text in texts):
        raise ValueError(f"a regex or string is too large: the limit is {LONGEST_REGEX} characters")


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name[:80]}: {error}") from None
