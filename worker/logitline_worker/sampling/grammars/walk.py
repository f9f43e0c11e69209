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
# A copy of the scout holds its whole history, so a long output does without drafts once that gets slow.
_LONG_OUTPUT, _COPY_SECONDS = 4096, 0.002


class Walk:
    def __init__(
        self,
        judge: LLMatcher,
        scout: LLMatcher | None,
        stand_ins: dict[int, int],
        size: int,
        end_ids: list[int],
        start_bytes: int,
    ) -> None:
        """`size` is the vocabulary's, and the id that the matchers take for the end."""
        self._judge, self._scout, self._size, self._end_ids = judge, scout, size, end_ids
        self._stand_ins, self._start_bytes = stand_ins, start_bytes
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
            ending = token in ends and self._allowed.can_end
            self._output.append(self._size if ending else self._stand_ins.get(token, token))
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
        start = time.process_time()
        ahead = self._scout.deep_copy()
        if len(self._output) > _LONG_OUTPUT and time.process_time() - start > _COPY_SECONDS:
            self._scout = None
        found = []
        for token in draft:
            if token in ends or time.process_time() > deadline:
                break
            if not ahead.consume_tokens([self._stand_ins.get(token, token)]):
                break
            allowed = self._mask(ahead, ends)
            if ahead.is_error():
                break
            found.append(allowed)
        return found

    def _mask(self, matcher: LLMatcher, ends: list[int]) -> Allowed:
        bits = bytearray(matcher.compute_bitmask())
        for token, stand_in in self._stand_ins.items():
            _take(bits, token)
            bits[token // 8] |= _take(bits, stand_in) << token % 8
        # Lark's `stop=""` allows the end within a grammar, but here nothing could follow it.
        if can_end := _take(bits, self._size) and (matcher.is_stopped() or matcher.is_accepting()):
            for end in ends:
                bits[end // 8] |= 1 << end % 8
        return Allowed(bytes(bits[: -(-self._size // 32) * 4]), can_end)


def _take(bits: bytearray, token: int) -> bool:
    """Clear its bit, and say whether it was set."""
    bit = bits[token // 8] & 1 << token % 8
    bits[token // 8] ^= bit
    return bool(bit)
