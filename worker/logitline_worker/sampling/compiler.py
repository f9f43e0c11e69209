"""Compile grammars beside the steps, so that a slow one holds up no running request."""

import json
import re
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Annotated

import msgspec
from llguidance import LLMatcher, LLParserLimits

from logitline_protocol.lines import GrammarKind
from logitline_worker.sampling.grammar import Grammar, Vocabulary, failure_of
from logitline_worker.sampling.pick import SlotError

# With unbounded white space between JSON tokens, a weak model never gets to the end.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,20}"
# Forcing would spell out all text that has no alternative within one step: a gigabyte for a{1000000000}.
_UNFORCED = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @request'}
_LIMITS = LLParserLimits(verbose_errors=False)
_HARMLESS_LENGTH = 4096  # a longer source is first tried in a process of its own
# One mask can take time that is quadratic in a regex, and masks are computed within the steps.
_LONGEST_REGEX = 16384
_JSON_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_GRAMMARS_KEPT = 16


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._compilation = lru_cache(_GRAMMARS_KEPT)(self._start)

    def grammar(self, kind: GrammarKind, source: str, timeout: float) -> Grammar | SlotError | None:
        """None if it is not ready in time. The work goes on, for a later call to collect."""
        try:
            compiled = self._compilation(kind, source).result(timeout)
        except TimeoutError:
            return None
        return compiled if isinstance(compiled, SlotError) else Grammar(compiled, self._vocabulary.size)

    def _start(self, kind: GrammarKind, source: str) -> Future[LLMatcher | SlotError]:
        return self._thread.submit(self._compile, kind, source)

    def _compile(self, kind: GrammarKind, source: str) -> LLMatcher | SlotError:
        problem = f"the {kind} cannot be compiled"
        try:
            definition = _definition(kind, source)
            texts = [source] if kind == "regex" else _JSON_STRING.findall(source)
            if any(len(text) > _LONGEST_REGEX for text in texts):
                raise ValueError(f"a regex or string is too large: the limit is {_LONGEST_REGEX} characters")
            if len(source) > _HARMLESS_LENGTH and not _survives_trial(definition):
                raise ValueError("it is too large or too deeply nested")
            matcher = LLMatcher(self._vocabulary.for_grammars, definition, log_level=0, limits=_LIMITS)
        except (ValueError, TypeError, RecursionError, OSError, SlotError) as error:
            return SlotError("grammar", f"{problem}: {error}")
        return failure_of(matcher, problem) or matcher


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


def _survives_trial(definition: str) -> bool:
    command = [sys.executable, "-P", "-m", "logitline_worker.sampling.trial"]
    return subprocess.run(command, input=definition, text=True, capture_output=True).returncode == 0
