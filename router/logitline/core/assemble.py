"""Gather a request's protocol lines into choices: text, stops, offsets and logprobs."""

from array import array

from logitline.core.reader import Reader
from logitline.core.request import BeamStep, Delta, Finish, Item, Request, Usage
from logitline.core.scores import ScoreTable
from logitline.core.text import TextStream
from logitline.core.vocabulary import Vocabulary
from logitline_protocol.lines import Beam, Done, Experts, Live, Logprob, PromptLogprob, SlotLine, Token
from logitline_protocol.shared import LARGE, Ids, derived

_NO_SCORES = ScoreTable()  # nothing is ever added to it


class Choice:
    """One choice, with what has not been taken from it yet."""

    __slots__ = (
        "count",
        "ending",
        "experts",
        "finish",
        "first",
        "ids",
        "index",
        "item",
        "item_index",
        "offsets",
        "prompt_scores",
        "reader",
        "scores",
        "stop_ids",
        "text",
    )

    def __init__(
        self, index: int, item_index: int, item: Item, prompt_scores: ScoreTable, vocabulary: Vocabulary
    ) -> None:
        self.index = index
        self.item_index = item_index
        self.item = item
        self.text = TextStream(vocabulary, item.text)
        self.reader = item.reading and Reader(item.reading, index, item.text.skip_special)
        self.prompt_scores = prompt_scores  # one for all choices of the item
        self.stop_ids: frozenset[int] = derived(item.params.stop_ids, frozenset)
        self._clear()
        self.count = 0
        self.first = True
        self.ending: Finish | None = None  # known before the slot's DONE; later tokens are dropped
        self.finish: Finish | None = None

    def add(self, token: int) -> bool:
        """Returns whether the token completes a stop string, which the engine cannot know."""
        item = self.item
        self.ids.append(token)
        if item.params.logprobs is not None:
            self.offsets.append(self.text.offset(token))
        self.count += 1
        stop, is_last = None, token in self.stop_ids
        if not is_last or item.text.keep_stop:
            if self.reader:
                self.reader.note(token, self.text.offset(token))
            stop = self.text.add(token, not is_last and self.count > item.params.min_tokens)
        if is_last or stop:
            self.ending = Finish("stop", stop or token)
        if self.reader:
            self.reader.add(self.text.take())
        return bool(stop)

    def end(self, done: Done, beam: Beam | None = None) -> None:
        reason = beam.reason if beam else done.reason
        self.finish = self.ending or Finish("abort" if reason == "cancel" else reason)
        self.finish.cached, self.finish.compiled = done.cached, done.compiled
        if beam:
            self.finish.beam_score, self.finish.cumulative_logprob = beam.score, beam.cumulative
        self.text.end()
        if self.reader:
            self.reader.end(self.text.take(), by_itself=isinstance(self.finish.matched, int))
            self.finish.calls = self.reader.calls

    def take(self) -> Delta:
        prompt_scores = self.prompt_scores if self.first else None
        text, ids = self.text.take(), self.ids.tolist() if len(self.ids) < LARGE else Ids(self.ids)
        delta = Delta(
            self.index, self.item_index, text, ids, self.offsets, self.scores, prompt_scores, self.finish
        )
        delta.experts = self.experts
        if self.reader:
            delta.parts = self.reader.take()
        self.first = False
        if self.finish is None:
            self._clear()
        return delta

    def _clear(self) -> None:
        params = self.item.params
        self.ids, self.offsets = array("i"), array("i")
        self.experts = None if params.experts is None else array("i")
        self.scores = _NO_SCORES if params.logprobs is None else ScoreTable(params.ids)


class Assembler:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._choices: list[Choice] = []
        self._current: list[Choice] = []  # by slot: the choice that its T and LP lines belong to
        self._beams: dict[int, list[tuple[Choice, Beam]]] = {}
        self._open_steps: dict[int, BeamStep] = {}  # by slot, while their LP lines are due
        self._steps: list[Delta] = []
        self._first_choices: list[Choice] = []
        self._slots: list[int] = []  # by choice
        self._changed: set[int] = set()
        for item_index, item in enumerate(request.items):
            start = len(self._choices)
            scores = _NO_SCORES if item.params.prompt_logprobs is None else ScoreTable(item.params.ids)
            choices = [Choice(start + n, item_index, item, scores, vocabulary) for n in range(item.n)]
            self._choices += choices
            slot = len(self._current)
            self._slots += [slot] * item.n if item.params.beams else range(slot, slot + item.n)
            self._current += choices[:1] if item.params.beams else choices
            self._first_choices.append(choices[0])

    def feed(self, lines: list[SlotLine]) -> list[int]:
        """Returns the slots that have reached a stop string and should be stopped."""
        stopped: list[int] = []
        for line in lines:
            choice = self._current[line.slot]
            if type(line) is Token:
                if choice.ending is None:
                    at_stop_string = choice.add(line.id)
                    # Beams are given all together, at their DONE.
                    if not choice.item.params.beams:
                        self._changed.add(choice.index)
                        if at_stop_string:
                            stopped.append(line.slot)
            elif type(line) is Logprob:
                if line.slot in self._open_steps:
                    self._open_steps[line.slot].scores.append(line.scores)
                    self._close_step(line.slot)
                elif line.index < choice.count:
                    choice.scores.append(line.scores)
            elif type(line) is PromptLogprob:
                choice.prompt_scores.append(line.scores)
            elif type(line) is Experts:
                if choice.ending is None and choice.experts is not None:
                    choice.experts.extend(line.ids)
            elif type(line) is Live:
                self._open_steps[line.slot] = BeamStep(line, [])
                self._close_step(line.slot)
            elif type(line) is Beam:
                self._open_beam(line)
            elif type(line) is Done:
                self._end(line)
        return stopped and [slot for slot in stopped if self._current[slot].finish is None]

    def abort(self, name: str) -> list[int]:
        """Take no more tokens for the items of that name. Returns their slots, which should be stopped."""
        slots = [slot for slot, choice in enumerate(self._current) if choice.item.name == name]
        for slot in slots:
            self._current[slot].ending = self._current[slot].ending or Finish("abort")
        return slots

    def take(self) -> list[Delta]:
        """What is new since the last call: the steps of beam searches, then the choices in their order."""
        deltas, self._steps = self._steps, []
        for index in sorted(self._changed):
            if self._has_its_prompt(choice := self._choices[index]):
                self._changed.remove(index)
                deltas.append(choice.take())
        return deltas

    def origin(self, index: int) -> tuple[int, Item, int]:
        """A choice's slot, its item, and its number of tokens so far."""
        choice = self._choices[index]
        return self._slots[index], choice.item, choice.count

    def usage(self) -> Usage:
        usage = Usage()
        for choice in self._choices:
            usage.completion += choice.count
            usage.reasoning += choice.reader.reasoning_tokens if choice.reader else 0
        for choice in self._first_choices:
            usage.prompt += len(choice.item.ids)
            usage.cached += choice.finish.cached if choice.finish else 0
        return usage

    def _has_its_prompt(self, choice: Choice) -> bool:
        """Only an item's first sequence scores the prompt, and another may get ahead of it."""
        first = self._first_choices[choice.item_index]
        return choice.prompt_scores is _NO_SCORES or bool(first.count or first.finish)

    def _close_step(self, slot: int) -> None:
        """If it is whole."""
        step, choice = self._open_steps[slot], self._current[slot]
        if choice.item.params.logprobs is None or len(step.scores) == len(step.line.ids):
            del self._open_steps[slot]
            delta = Delta(choice.index, choice.item_index, "", (), (), _NO_SCORES, choice.prompt_scores, None)
            delta.step = step
            self._steps.append(delta)

    def _open_beam(self, line: Beam) -> None:
        best = self._first_choices[self._current[line.slot].item_index]
        choice = self._current[line.slot] = self._choices[best.index + line.index]
        self._beams.setdefault(line.slot, []).append((choice, line))

    def _end(self, done: Done) -> None:
        current = self._current[done.slot]
        results: list[tuple[Choice, Beam | None]] = [*self._beams.pop(done.slot, [(current, None)])]
        if current.item.params.beams and done.reason == "cancel":
            # A search has no partial output, even if some of its results had come.
            best = self._first_choices[current.item_index]
            for index in range(best.index, best.index + best.item.n):
                fresh = Choice(index, best.item_index, best.item, best.prompt_scores, self._vocabulary)
                self._choices[index] = fresh
            self._first_choices[best.item_index] = self._choices[best.index]
            results = [(choice, None) for choice in self._choices[best.index : best.index + best.item.n]]
        for choice, beam in results:
            choice.end(done, beam)
            self._changed.add(choice.index)
