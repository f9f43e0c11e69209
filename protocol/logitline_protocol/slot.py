"""The lines that may answer one BGEN, and their order."""

import math

from logitline_protocol.codec import ProtocolError
from logitline_protocol.lines import (
    Beam,
    Begin,
    Done,
    Error,
    Experts,
    Live,
    Logprob,
    PromptLogprob,
    Reason,
    Scores,
    SlotLine,
    Token,
)
from logitline_protocol.shared import derived


class SlotState:
    """Accepts `PLP* (T LP?)* DONE`, or `PLP* (LIVE LP*)* (BEAM (T LP?)+)+ DONE` for a beam search.

    ERR may cut that short anywhere, and `DONE cancel` anywhere but before an LP that is due.
    EXP lines come in between, each before the T that its position led to.
    With `vocab`, a token outside the vocabulary is refused as well.
    With `routed`, so is another number of experts.
    """

    def __init__(self, begin: Begin, vocab: int | None = None, routed: int | None = None) -> None:
        params = begin.params
        self.ended = False
        self._slot = begin.slot
        self._params = params
        self._max_new = begin.max_new
        self._vocab = vocab
        self._routed = routed
        self._next_routed = math.inf if params.experts is None else params.experts
        self._named = list(params.ids)
        self._prompt_length = len(begin.ids) - params.resume
        self._next_position = self._prompt_length if params.prompt_logprobs is None else params.prompt_start
        self._next_index = params.resume
        self._generated = 0
        self._logprobs_due = self._next_logprob = 0  # how many, and the index of the first
        self._live = 1  # the beams that the next LIVE may extend
        self._live_steps = 0
        self._stop_ids: frozenset[int] = derived(params.stop_ids, frozenset)
        self._stopped = params.resume > 0 and begin.ids[-1] in self._stop_ids
        self._beam: Beam | None = None

    def accept(self, line: SlotLine) -> None:
        if self.ended:
            raise self._fault("a line after the slot's end")
        # Not `match` or isinstance: each miss of theirs calls the structs' metaclass, for every line.
        if type(line) is Logprob:
            self._accept_logprob(line)
        elif type(line) is Error:
            self.ended = True
        elif self._logprobs_due:
            raise self._fault(f"no LP line for token {self._next_index - 1}")
        elif type(line) is PromptLogprob:
            self._accept_prompt_logprob(line)
        elif type(line) is Experts:
            self._accept_experts(line)
        elif type(line) is Done and line.reason == "cancel":
            self.ended = True
        elif self._next_position < self._prompt_length:
            raise self._fault(f"no PLP line for position {self._next_position}")
        elif type(line) is Token:
            self._accept_token(line)
        elif type(line) is Live:
            self._accept_live(line)
        elif type(line) is Beam:
            self._accept_beam(line)
        elif type(line) is Done:
            self._accept_done(line)

    def _accept_token(self, line: Token) -> None:
        if self._params.beams and self._beam is None:
            raise self._fault("T before the first BEAM")
        if line.index != self._next_index:
            raise self._fault(f"T {line.index} where T {self._next_index} was due")
        if self._stopped or line.index >= self._max_new:
            raise self._fault("T after the last token")
        if self._params.live and line.index > self._live_steps:
            raise self._fault(f"no LIVE line for token {self._live_steps}")
        if self._vocab is not None and line.id >= self._vocab:
            raise self._fault("a token outside the vocabulary")
        if self._next_routed < self._prompt_length + line.index:
            raise self._fault(f"no EXP line for position {self._next_routed}")
        self._next_index += 1
        self._generated += 1
        self._stopped = line.id in self._stop_ids
        self._logprobs_due, self._next_logprob = self._params.logprobs is not None, line.index

    def _accept_logprob(self, line: Logprob) -> None:
        if not self._logprobs_due or line.index != self._next_logprob:
            raise self._fault(f"LP {line.index} was not due")
        self._check_scores(line.scores, self._params.logprobs or 0)
        self._logprobs_due -= 1
        self._next_logprob += 1

    def _accept_prompt_logprob(self, line: PromptLogprob) -> None:
        if line.position != self._next_position or line.position >= self._prompt_length:
            raise self._fault(f"PLP {line.position} was not due")
        self._check_scores(line.scores, self._params.prompt_logprobs or 0)
        self._next_position += 1

    def _accept_experts(self, line: Experts) -> None:
        if line.position != self._next_routed or line.position >= self._prompt_length + self._max_new - 1:
            raise self._fault(f"EXP {line.position} was not due")
        if self._routed not in (None, len(line.ids)) or max(line.ids, default=0) >= 2**31:
            raise self._fault("EXP with other experts than READY's routing allows")
        self._next_routed += 1

    def _accept_live(self, line: Live) -> None:
        params, count = self._params, len(line.ids)
        if not params.live or self._beam or line.index != self._live_steps or line.index + 1 >= self._max_new:
            raise self._fault(f"LIVE {line.index} was not due")
        if not 0 < count == len(line.parents) <= params.beams or max(line.parents) >= self._live:
            raise self._fault("LIVE with too many beams, or parents that are not live")
        if max(line.sums) > 0 or (self._vocab is not None and max(line.ids) >= self._vocab):
            raise self._fault("LIVE with a sum above 0, or a token outside the vocabulary")
        self._logprobs_due, self._next_logprob = 0 if params.logprobs is None else count, 0
        self._live = count
        self._live_steps = self._next_index = line.index + 1

    def _accept_beam(self, line: Beam) -> None:
        due = 0 if self._beam is None else self._beam.index + 1
        if line.index != due or due >= self._params.beams:
            raise self._fault(f"BEAM {line.index} was not due")
        if line.reason == "cancel" or math.isnan(line.score) or not line.cumulative <= 0:
            raise self._fault("BEAM with an impossible score or reason")
        if self._beam is not None:
            self._check_ending(self._beam.reason)
        self._beam = line
        self._next_index = 0
        self._stopped = False

    def _accept_done(self, line: Done) -> None:
        if self._params.beams and self._beam is None:
            raise self._fault("DONE before the first BEAM")
        self._check_ending(line.reason if self._beam is None else self._beam.reason)
        if self._next_routed < self._prompt_length + self._next_index - 1:
            raise self._fault(f"no EXP line for position {self._next_routed}")
        if line.generated != self._generated:
            raise self._fault(f"DONE counts {line.generated} tokens, but {self._generated} came")
        self.ended = True

    def _check_ending(self, reason: Reason) -> None:
        if reason == "length" and self._next_index != self._max_new:
            raise self._fault(f"ended by length after {self._next_index} of {self._max_new} tokens")
        stopped_by_text = self._params.beam_stops and self._next_index > 0
        if reason == "stop" and not (self._stopped or stopped_by_text):
            raise self._fault("ended by stop without a stop token")

    def _check_scores(self, scores: Scores, top: int) -> None:
        if not scores.logprob <= 0 or scores.rank < 1:
            raise self._fault("a logprob or rank that is out of range")
        # Masked tokens are left out, so a list may be short, but the best token is never masked.
        if not (top > 0) <= len(scores.top_ids) <= top:
            raise self._fault(f"{len(scores.top_ids)} alternatives where {top} were asked for")
        if scores.named_ids != self._named:
            raise self._fault("other named ids than were asked for")
        if (top and max(scores.top_logprobs) > 0) or (self._named and max(scores.named_logprobs) > 0):
            raise self._fault("a logprob above 0")
        if top and self._vocab is not None and max(scores.top_ids) >= self._vocab:
            raise self._fault("an alternative outside the vocabulary")

    def _fault(self, text: str) -> ProtocolError:
        return ProtocolError(f"slot {self._slot}: {text}")
