"""Fill a step's spare rows with a draft model's guesses, wherever that is expected to save time.

Like any draft, they are only checked against the seeded choice. So all of this may depend on the clock.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from logitline_protocol.lines import Begin
from logitline_worker.engine.draft_model import DraftModel, Shadow
from logitline_worker.engine.runner import Runner
from logitline_worker.graph.state import PAGE_SIZE
from logitline_worker.sampling.pick import Picked
from logitline_worker.sampling.sampler import Sampler
from logitline_worker.scheduling.memory import Memory
from logitline_worker.scheduling.pages import Root
from logitline_worker.scheduling.payoff import Agreement, Costs, Step, expected_hits
from logitline_worker.scheduling.plan import Budget, Plan, Work
from logitline_worker.scheduling.sequence import Sequence

Clock = Callable[[], float]

_PROBING = 0.02  # the share of the time that goes into finding out whether drafting would pay again
_LENGTH_SHARE = 0.2  # how far one output moves the length that is expected of the next
_REHEARSALS = 2


class Guess(NamedTuple):
    token: int
    confidence: float


_FAILED = Guess(-1, 0.0)


@dataclass(eq=False, slots=True)
class Follower:
    """What drafting keeps for one slot."""

    sampler: Sampler
    shadow: Shadow
    agreement: Agreement
    prompt_length: int
    longest: int  # most ids that it may reach
    ids: list[int] = field(default_factory=list)  # the target's own list, once it has been scheduled
    guesses: list[Guess] = field(default_factory=list)  # after the shadow's ids, also those that were not run
    draft: list[int] = field(default_factory=list)  # those that were
    chance: float = 1.0  # that all of the draft comes true


class Drafting:
    def __init__(
        self, model: DraftModel, target: Runner, memory: Memory, budget: Budget, clock: Clock
    ) -> None:
        """`memory` is the target's. Both caches must be empty."""
        self._model, self._memory, self._budget, self._clock = model, memory, budget, clock
        model.fit_to(target.decoder.vocab_size)
        self._target_costs = self._measure(target, budget.cheap_rows)
        self._costs = self._measure(model.runner, budget.rows)
        self._followers: dict[int, Follower] = {}
        self._agreement = Agreement()
        self._usual_output: float | None = None
        self._probing_seconds = 0.0

    def open(self, request: Begin, sampler: Sampler) -> None:
        params = request.params
        if params.processor:  # which is never shown a draft
            return
        shadow = Shadow(Sequence(request.slot, [], Root(params.salt)))
        prompt_length = len(request.ids) - params.resume
        longest = min(prompt_length + request.max_new, self._model.runner.context)
        self._followers[request.slot] = Follower(
            sampler, shadow, Agreement(self._agreement), prompt_length, longest
        )

    def close(self, slot: int) -> None:
        if follower := self._followers.pop(slot, None):
            self._model.release(follower.shadow)
            if 0 < len(follower.ids) < follower.longest:  # one that was cut off would have gone on
                generated = len(follower.ids) - follower.prompt_length
                usual = self._usual_output or generated
                self._usual_output = usual + _LENGTH_SHARE * (generated - usual)

    def flush(self) -> None:
        self._model.flush()

    def note(self, works: list[Work], seconds: float) -> None:
        """The target has taken so long."""
        rows = sum(work.end - work.sequence.computed + len(work.draft) for work in works)
        if 0 < rows <= self._budget.cheap_rows and all(work.samples and not work.scored for work in works):
            self._target_costs.note(rows, seconds)
            self._probing_seconds += _PROBING * seconds

    def propose(self, plan: Plan) -> None:
        """A draft that the scheduler has looked up stays, unless the model's promises more."""
        rows = sum(work.end - work.sequence.computed + len(work.scored) for work in plan.work)
        room = self._budget.cheap_rows - rows
        works = {
            follower: work
            for work in (plan.work if room > 0 else ())
            if (follower := self._followers.get(work.sequence.slot)) and _can_draft(follower, work)
        }
        if not works:
            return
        step = Step(self._target_costs, rows, sum(work.samples for work in plan.work))
        chosen = self._choose(works, step, room)
        ready = self._catch_up(chosen)
        for follower in ready:
            works[follower].draft = []
        for work in plan.work:
            step.add(len(work.draft), _looked_up_hits(work, len(work.draft)))
        self._guess(ready, step)
        room -= sum(len(work.draft) for work in plan.work)
        for follower, work in works.items():
            # One that was not chosen may still have the draft of a step that had to wait for a mask.
            draft = [] if work.draft else follower.draft[:room]
            if draft and self._memory.grow(work.sequence, len(draft)):
                work.draft, room = draft, room - len(draft)

    def _choose(self, works: dict[Follower, Work], step: Step, room: int) -> list[Follower]:
        """Those that the model should work for. Each is judged as if the others were like it."""
        count, needed = min(len(works), room), [follower.shadow for follower in works]
        chosen: list[Follower] = []
        for follower, work in works.items():
            self._score(follower, work.sequence.ids)
            shadow = follower.shadow
            if follower.guesses or len(chosen) == count or not self._model.hold(shadow, room, needed):
                continue
            gain = self._saving(follower, work, step, count, room // count) * self._tokens_to_come(follower)
            pays = gain > max(self._costs(shadow.behind) - self._costs(1), 0)
            probes = self._probing_seconds > self._costs(min(shadow.behind, self._budget.step_tokens))
            if pays or (probes and not work.draft):
                chosen.append(follower)
                self._probing_seconds = 0
        return chosen

    def _score(self, follower: Follower, ids: list[int]) -> None:
        if new := ids[len(follower.shadow.sequence.ids) :]:
            for (token, confidence), actual in zip(follower.guesses, new, strict=False):
                follower.agreement.note(confidence, token == actual)
                if token != actual:
                    break
            follower.guesses, follower.draft, follower.chance = [], [], 1.0
            follower.ids = ids
            self._model.follow(follower.shadow, ids)

    def _saving(self, follower: Follower, work: Work, step: Step, count: int, depth: int) -> float:
        """The seconds for each token, against a step with the draft that was looked up, if any."""
        length, rate = min(len(work.draft), depth), follower.agreement.overall
        looked_up = step.seconds_a_token_with(count * length, count * _looked_up_hits(work, length))
        return looked_up - min(
            step.seconds_a_token_with(
                count * length, count * expected_hits(rate, length), length * self._costs(count)
            )
            for length in range(1, depth + 1)
        )

    def _tokens_to_come(self, follower: Follower) -> float:
        """An output that is longer than usual is taken to be half done."""
        length = len(follower.ids)
        generated = length - follower.prompt_length
        return min(follower.longest - length, max((self._usual_output or math.inf) - generated, generated))

    def _catch_up(self, followers: list[Follower]) -> list[Follower]:
        """A long prompt takes several steps, so that streams go on. Returns those that got a first guess."""
        left, shares = self._budget.step_tokens, []
        for follower in followers:
            shares.append((follower.shadow, rows := min(follower.shadow.behind, left)))
            left -= rows
        started = self._clock()
        self._model.catch_up(shares)
        if ready := [follower for follower in followers if not follower.shadow.behind]:
            self._ask(ready)
        if rows := self._budget.step_tokens - left:
            self._costs.note(rows, self._clock() - started)
        return ready

    def _guess(self, followers: list[Follower], step: Step) -> None:
        """Each has its first guess. Add a token to every draft in each round, while a round pays."""
        while followers:
            step.drafting_seconds += self._costs(len(followers))
            followers = [follower for follower in followers if self._lengthen(follower, step)]
            del followers[self._budget.cheap_rows - step.rows :]
            hope = sum(follower.chance * follower.agreement.overall for follower in followers)
            if not (followers and step.gains_by(len(followers), hope, self._costs(len(followers)))):
                return
            started = self._clock()
            self._model.run_ahead([(follower.shadow, follower.draft[-1]) for follower in followers])
            self._ask(followers)
            self._costs.note(len(followers), self._clock() - started)

    def _lengthen(self, follower: Follower, step: Step) -> bool:
        """Add its last guess to its draft, if that is worth a row. Returns whether another could follow."""
        guess = follower.guesses[-1]
        chance = follower.chance * follower.agreement.at(guess.confidence)
        if guess is _FAILED or step.rows >= self._budget.cheap_rows or not step.gains_by(1, chance):
            return False
        step.add(1, chance)
        follower.draft.append(guess.token)
        follower.chance = chance
        return len(follower.ids) + len(follower.draft) + 1 < follower.longest

    def _ask(self, followers: list[Follower]) -> None:
        picks = [follower.sampler.guess(follower.ids, follower.draft) for follower in followers]
        outcomes = self._model.answer([follower.shadow for follower in followers], picks)
        for follower, outcome in zip(followers, outcomes, strict=True):
            if isinstance(outcome, Picked) and outcome.scores:
                follower.guesses.append(Guess(outcome.token, math.exp(outcome.scores.logprob)))
            else:
                follower.guesses.append(_FAILED)

    def _measure(self, runner: Runner, most_rows: int) -> Costs:
        def seconds_for(rows: int) -> float:
            started = self._clock()
            runner.rehearse(rows)
            return self._clock() - started

        most = min(runner.context, PAGE_SIZE, most_rows)
        few = min(self._budget.cheap_rows, most)
        sizes = sorted({*range(1, few + 1), most})
        rounds = [list(map(seconds_for, sizes)) for _ in range(_REHEARSALS)]
        seconds = list(map(min, zip(*rounds, strict=True)))
        return Costs(seconds[:few], seconds[-1] / most)


def _can_draft(follower: Follower, work: Work) -> bool:
    sequence = work.sequence
    return work.samples and work.end > sequence.computed and len(sequence.ids) + 1 < follower.longest


def _looked_up_hits(work: Work, length: int) -> float:
    return expected_hits(work.sequence.drafter.hit_rate, length) if work.sequence.drafter else 0
