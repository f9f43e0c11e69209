"""One sequence of a request, which outlives the slots that compute it."""

from array import array

from msgspec.structs import replace

from logitline_protocol.lines import (
    Beam,
    Begin,
    Done,
    Experts,
    Live,
    Logprob,
    PromptLogprob,
    SlotLine,
    Token,
)
from logitline_protocol.params import without_prompt_logprobs
from logitline_protocol.shared import Ids, derived


class TrackedSequence:
    """Remembers what has been delivered, so that another slot can go on from exactly there."""

    __slots__ = (
        "_held",
        "_held_experts",
        "_next_position",
        "_next_routed",
        "_results_given",
        "_results_seen",
        "adapter",
        "begin",
        "deaths",
        "ended",
        "last_step",
        "output",
        "stopped",
    )

    def __init__(self, begin: Begin) -> None:
        self.begin = begin
        self.adapter = begin.params.adapter  # its name, which `begin` has until the digest takes its place
        self.output = array("i")
        self.deaths = 0  # replicas that were lost while they had this sequence
        self.last_step = 0.0  # when its last token came
        self.stopped = False  # the router wants no more of it, except its DONE
        self.ended = False
        self._next_position = begin.params.prompt_start
        self._next_routed = begin.params.experts
        self._held: Token | None = None
        self._held_experts: tuple[Experts, ...] = ()
        self._results_given = self._results_seen = 0  # lines of a beam search: delivered, and from this slot

    @property
    def has_delivered(self) -> bool:
        params = self.begin.params
        of_prompt = self._next_position > params.prompt_start or self._next_routed != params.experts
        return bool(self.output or self._results_given) or of_prompt

    @property
    def can_change_weights(self) -> bool:
        """Only output tokens can say which weights made them, and a decision's must all have the same."""
        begin = self.begin
        return not begin.params.beams and (self.ended or not (begin.max_new <= 1 or self._owes_of_prompt))

    @property
    def length(self) -> int:
        """The context that its next token needs."""
        return len(self.begin.ids) + len(self.output)

    def is_cut_short(self, done: Done) -> bool:
        """Whether its slot has ended only because the replica's context has."""
        begin = self.begin
        unfinished = begin.params.resume + len(self.output) < begin.max_new
        return done.reason == "length" and unfinished and not (self.stopped or begin.params.beams)

    def take(
        self, line: Token | Logprob | PromptLogprob | Experts | Live | Beam | Done, delivered: list[SlotLine]
    ) -> None:
        """Append to `delivered` whatever this line completes.

        A T waits for its LP, and an EXP for the token that its position gave, because a replica may die in
        between. A beam search then starts again, and repeats its lines.
        """
        params = self.begin.params
        line.slot = self.begin.slot
        if type(line) is Done:
            self.ended = True
            if self.stopped:
                line.reason = "cancel"  # it may have ended by itself, but its last lines were dropped
            if not params.beams:
                line.generated = len(self.output)
            line.cached = min(line.cached, len(self.begin.ids))
            delivered.append(line)
        elif self.stopped:
            pass
        elif type(line) is PromptLogprob:
            self._next_position = line.position + 1
            delivered.append(line)
        elif type(line) is Experts:
            self._held_experts += (line,)
            self._release_experts(len(self.begin.ids) - 1, delivered)
        elif params.beams:
            self._results_seen += 1
            if self._results_seen > self._results_given:
                self._results_given += 1
                delivered.append(line)
        elif type(line) is Token and params.logprobs is not None:
            self._held = line
        else:
            token = line if type(line) is Token else self._held
            assert token is not None
            if self._held_experts:
                self._release_experts(self.length, delivered)
            self.output.append(token.id)
            delivered += (token,) if token is line else (token, line)

    def interrupt(self) -> Done | None:
        """Its slot is gone. Gives the DONE if nothing else was missing."""
        self._results_seen, self._held_experts = 0, ()
        begin, output = self.begin, self.output
        if self.stopped:
            return Done(begin.slot, "cancel")
        if output and output[-1] in derived(begin.params.stop_ids, frozenset):
            return Done(begin.slot, "stop")
        if self.has_delivered and len(output) == begin.max_new and not self._owes_of_prompt:
            return Done(begin.slot, "length")
        return None

    def remainder(self, slot: int, fingerprint: str, context: int | None = None) -> Begin:
        """The BGEN that asks for all that has not been delivered, as far as the context reaches."""
        begin, max_new = self.begin, self.begin.max_new
        if context is not None:
            max_new = min(max_new, context - (len(begin.ids) - begin.params.resume) + 1)
        params = replace(begin.params, fingerprint=fingerprint)
        if not self.has_delivered:
            return Begin(slot, max_new, begin.ids, params)
        if self._owes_prompt_logprobs:
            params = replace(params, prompt_start=self._next_position)
        else:
            params = without_prompt_logprobs(params)
        params = replace(params, resume=params.resume + len(self.output), experts=self._next_routed)
        return Begin(slot, max_new, Ids(begin.ids, self.output.tolist()), params)

    def _release_experts(self, stop: int, delivered: list[SlotLine]) -> None:
        if due := [line for line in self._held_experts if line.position < stop]:
            delivered += due
            self._held_experts, self._next_routed = self._held_experts[len(due) :], due[-1].position + 1

    @property
    def _owes_of_prompt(self) -> bool:
        owes_experts = self._next_routed is not None and self._next_routed < len(self.begin.ids) - 1
        return owes_experts or self._owes_prompt_logprobs

    @property
    def _owes_prompt_logprobs(self) -> bool:
        return self.begin.params.prompt_logprobs is not None and self._next_position < len(self.begin.ids)
