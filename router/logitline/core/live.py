"""The live beams of a search, put together from its steps."""

from collections.abc import Sequence

from msgspec import Struct

from logitline.core.request import BeamStep, Item
from logitline.core.scores import ScoreTable
from logitline.core.text import TextStream
from logitline.core.vocabulary import Vocabulary
from logitline_protocol.lines import beam_score


class Output(Struct):
    """All of one choice or beam so far."""

    text: str
    ids: Sequence[int]
    scores: ScoreTable
    beam_score: float | None = None
    cumulative_logprob: float | None = None


class LiveBeams:
    """A step says only what is new, so a reader that has fallen behind holds the whole beams of just one."""

    def __init__(self, item: Item, vocabulary: Vocabulary) -> None:
        self._length_penalty = item.params.length_penalty
        self._beams = [(Output("", [], ScoreTable(item.params.ids)), TextStream(vocabulary, item.text))]

    def advance(self, step: BeamStep) -> list[Output]:
        """Gives the beams after this step, best first."""
        line, parents, self._beams = step.line, self._beams, []
        for place, (number, token, total) in enumerate(zip(line.parents, line.ids, line.sums, strict=True)):
            parent, parents_text = parents[number]
            text, scores = parents_text.fork(), parent.scores
            text.add(token, may_stop=False)  # the search has decided that it goes on
            if step.scores:
                scores = scores.copy()
                scores.append(step.scores[place])
            score = beam_score(total, line.index + 1, self._length_penalty)
            self._beams.append(
                (Output(parent.text + text.take(), [*parent.ids, token], scores, score, total), text)
            )
        return [beam for beam, _ in self._beams]
