"""Gather a request's protocol lines into choices: text, stops, offsets and logprobs."""

import math

from logitline.core.request import Delta, Finish, Item, Request, Usage
from logitline.core.text import TextStream
from logitline.core.vocabulary import Vocabulary
from logitline_protocol.lines import Beam, Done, Logprob, PromptLogprob, Scores, SlotLine, Token

MASKED = -9999.0  # JSON has no infinity


class Choice:
    """One choice, with what has not been taken from it yet."""

    __slots__ = (
        "count",
        "ending",
        "finish",
        "first",
        "ids",
        "index",
        "item",
        "item_index",
        "offsets",
        "prompt_scores",
        "scores",
        "text",
    )

    def __init__(self, index: int, item_index: int, item: Item, vocabulary: Vocabulary) -> None:
        self.index = index
        self.item_index = item_index
        self.item = item
        self.text = TextStream(vocabulary, item.text)
        self.ids: list[int] = []
        self.offsets: list[int] = []
        self.scores: list[Scores] = []
        self.prompt_scores: list[Scores] = []
        self.count = 0
        self.first = True
        self.ending: Finish | None = None  # known before the slot's DONE; later tokens are dropped
        self.finish: Finish | None = None

    def add(self, token: int) -> bool:
        """Returns whether the token completes a stop string, which the engine cannot know."""
        item = self.item
        self.ids.append(token)
        self.offsets.append(self.text.offset(token))
        self.count += 1
        if token in item.params.stop_ids:
            if item.text.keep_stop:
                self.text.add(token, False)
            self.ending = Finish("stop", token)
        elif stop := self.text.add(token, self.count > item.params.min_tokens):
            self.ending = Finish("stop", stop)
            return True
        return False

    def end(self, done: Done, beam: Beam | None = None) -> None:
        reason = beam.reason if beam else done.reason
        self.finish = self.ending or Finish("abort" if reason == "cancel" else reason)
        self.finish.cached, self.finish.compiled = done.cached, done.compiled
        if beam:
            self.finish.beam_score, self.finish.cumulative_logprob = beam.score, beam.cumulative
        self.text.end()

    def take(self) -> Delta:
        prompt_scores = self.prompt_scores if self.first else None
        text = self.text.take()
        delta = Delta(
            self.index, self.item_index, text, self.ids, self.offsets, self.scores, prompt_scores, self.finish
        )
        self.ids, self.offsets, self.scores, self.first = [], [], [], False
        return delta


class Assembler:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._choices: list[Choice] = []
        self._current: list[Choice] = []  # by slot: the choice that its T and LP lines belong to
        self._beams: dict[int, list[tuple[Choice, Beam]]] = {}
        self._first_choices: list[Choice] = []
        self._changed: set[int] = set()
        for item_index, item in enumerate(request.items):
            start = len(self._choices)
            choices = [Choice(start + offset, item_index, item, vocabulary) for offset in range(item.n)]
            self._choices += choices
            self._current += choices[:1] if item.params.beams else choices
            self._first_choices.append(choices[0])

    def feed(self, lines: list[SlotLine]) -> list[int]:
        """Returns the slots that have reached a stop string and should be stopped."""
        stopped = []
        for line in lines:
            choice = self._current[line.slot]
            if type(line) is Token:
                if choice.ending is None:
                    self._changed.add(choice.index)
                    if choice.add(line.id) and not choice.item.params.beams:
                        stopped.append(line.slot)
            elif type(line) is Logprob:
                if line.index < choice.count:
                    choice.scores.append(_finite(line.scores))
            elif type(line) is PromptLogprob:
                choice.prompt_scores.append(_finite(line.scores))
            elif type(line) is Beam:
                self._open_beam(line)
            elif type(line) is Done:
                self._end(line)
        return [slot for slot in stopped if self._current[slot].finish is None]

    def abort(self, name: str) -> list[int]:
        """Take no more tokens for the items of that name. Returns their slots, which should be stopped."""
        slots = [slot for slot, choice in enumerate(self._current) if choice.item.name == name]
        for slot in slots:
            self._current[slot].ending = self._current[slot].ending or Finish("abort")
        return slots

    def take(self) -> list[Delta]:
        """What is new since the last call, in the order of the choices."""
        deltas = [self._choices[index].take() for index in sorted(self._changed)]
        self._changed.clear()
        return deltas

    def usage(self) -> Usage:
        usage = Usage(completion=sum(choice.count for choice in self._choices))
        for choice in self._first_choices:
            usage.prompt += len(choice.item.ids)
            usage.cached += choice.finish.cached if choice.finish else 0
        return usage

    def _open_beam(self, line: Beam) -> None:
        best = self._first_choices[self._current[line.slot].item_index]
        choice = self._current[line.slot] = self._choices[best.index + line.index]
        choice.prompt_scores = best.prompt_scores
        self._beams.setdefault(line.slot, []).append((choice, line))

    def _end(self, done: Done) -> None:
        current = self._current[done.slot]
        results: list[tuple[Choice, Beam | None]] = [(current, None)]
        if done.slot in self._beams:
            results = [*self._beams.pop(done.slot)]
        elif current.item.params.beams:  # cancelled before the search had results
            results = [(choice, None) for choice in self._choices[current.index :][: current.item.n]]
        for choice, beam in results:
            choice.end(done, beam)
            self._changed.add(choice.index)


def _finite(scores: Scores) -> Scores:
    if scores.logprob == -math.inf:
        scores.logprob = MASKED
    if -math.inf in scores.named_logprobs:
        scores.named_logprobs = [MASKED if value == -math.inf else value for value in scores.named_logprobs]
    return scores
