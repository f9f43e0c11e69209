"""Follow one sequence's output through its grammar.

Whether a mask fits its fuel depends on all that the lexer has seen. So the *judge* has one history, whatever
it is asked: a mask, a token, a mask, a token, from the start of the output. Drafts go to the *scout*, whose
masks are the same, and whose failures only cut a draft short.
"""

import time

from llguidance import LLMatcher

from logitline_worker.sampling.grammars import limits
from logitline_worker.sampling.grammars.channel import Allowed, Answer, Question
from logitline_worker.sampling.grammars.compiler import error_of

_TURN_SECONDS = 0.1  # a replay answers with how far it has come, so that others get their turn
_DRAFT_SECONDS = 0.02


class Walk:
    def __init__(
        self, judge: LLMatcher, scout: LLMatcher | None, size: int, end_ids: list[int], start_bytes: int
    ) -> None:
        """`size` is the vocabulary's, and the id that the matchers take for the end."""
        self._judge, self._scout, self._size, self._end_ids = judge, scout, size, end_ids
        self._start_bytes = start_bytes
        self._output: list[int] = []
        self._scouted = 0
        self._allowed: Allowed | None = None

    def answer(self, question: Question) -> Answer:
        start = time.process_time()
        ends = [] if question.has_stop_ids else self._end_ids
        goal = len(self._output) + len(question.tokens)
        limits.allow_seconds(limits.MASK_SECONDS)
        self._allowed = self._allowed or self._mask(self._judge, ends)
        for token in question.tokens:
            if self._judge.is_error() or time.process_time() - start > _TURN_SECONDS:
                break
            limits.allow_seconds(limits.MASK_SECONDS)
            self._output.append(self._size if token in ends and self._allowed.can_end else token)
            self._judge.consume_tokens(self._output[-1:])
            self._allowed = self._mask(self._judge, ends)
        allowed = [self._allowed]
        if question.draft and len(self._output) == goal:
            allowed += self._scout_ahead(question.draft, ends, start + _DRAFT_SECONDS)
        limits.allow_seconds(0)
        seconds, grown = time.process_time() - start, limits.mapped_bytes() - self._start_bytes
        return Answer(len(self._output), allowed, error_of(self._judge), seconds, grown)

    def _scout_ahead(self, draft: list[int], ends: list[int], deadline: float) -> list[Allowed]:
        if self._scout is None or time.process_time() > deadline:
            return []
        self._scout.consume_tokens(self._output[self._scouted :])
        self._scouted = len(self._output)
        # A copy and no rollback, which leaves behind a cached mask that can be taken for another text's.
        ahead = self._scout.deep_copy()
        found = []
        for token in draft:
            if token in ends or time.process_time() > deadline or not ahead.consume_tokens([token]):
                break
            allowed = self._mask(ahead, ends)
            if ahead.is_error():
                break
            found.append(allowed)
        return found

    def _mask(self, matcher: LLMatcher, ends: list[int]) -> Allowed:
        bits = bytearray(matcher.compute_bitmask())
        if can_end := bool(bits[self._size // 8] >> self._size % 8 & 1):
            bits[self._size // 8] ^= 1 << self._size % 8
            for end in ends:
                bits[end // 8] |= 1 << end % 8
        return Allowed(bytes(bits[: -(-self._size // 32) * 4]), can_end)
