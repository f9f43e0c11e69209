"""A list of token ids, and how far the model has got with it."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import partial

from logitline_protocol.lines import Scores
from logitline_worker.graph.state import PAGE_SIZE
from logitline_worker.scheduling.drafts import Drafter
from logitline_worker.scheduling.pages import KeptScores, Page, Root
from logitline_worker.scheduling.shelf import Unit

page_table = partial(array, "i")  # which a back end copies as bytes, whatever the length


@dataclass(eq=False, slots=True)
class Sequence:
    slot: int
    ids: list[int]
    root: Root = Root()  # noqa: RUF009 (it is immutable)
    continues: bool = True  # whether the logits after the last id are wanted
    grows: bool = True  # whether the model will then go on from there
    unscored: range = range(0)  # positions whose logits are still wanted for prompt logprobs
    question: object = None  # what is asked of those logits, if the answers are worth keeping
    drafter: Drafter | None = None
    unrouted: int | None = None  # the first position whose experts are still wanted
    routes_last: bool = False  # whether those of the last id are among them, though its logits are not

    pages: list[Page] = field(default_factory=list)
    table: "array[int]" = field(default_factory=page_table)  # their numbers
    inherited: int = 0  # the first so many of them are held through the next
    known: list[Page] = field(default_factory=list)  # full pages that it or its parent left in the cache
    stored: int = 0  # positions that are in the pages
    computed: int = 0  # where the model goes on, which is earlier while it replays
    published: int = 0  # full pages that others can find
    passed_over: int = 0  # steps that it has waited for its turn
    cached: int | None = None  # positions that its first admission did not have to compute
    recalled: list[Scores] = field(default_factory=list)  # kept answers for the positions before `unscored`

    windows: list[Unit] = field(default_factory=list)  # window pages, for the pages from `first_window` on
    first_window: int = 0
    window_table: "array[int]" = field(default_factory=page_table)  # their numbers, after any for the rest

    state: Unit | None = None  # the recurrences at `computed`
    target: Unit | None = None  # where the step under way leaves them
    snapshot: Unit | None = None  # the last that it added to the cache
    saved: int = 0  # the position of its last snapshot
    fork: int = 0  # that of the next, if other sequences part from it there
    prompt_end: int = 0  # that of another: `wanted`, as it was at admission
    fallback: int = 0  # for a beam, that of its prompt's, which stays when its ancestors' are forgotten
    lag: int = 0  # drafted positions that the last step accepted, and `state` lacks

    @property
    def wanted(self) -> int:
        """Positions to compute. A sequence that is only scored has no use for its last one."""
        return len(self.ids) if self.continues or self.routes_last else len(self.ids) - 1

    @property
    def settled(self) -> int:
        """Positions with nothing left to do."""
        return min(self.computed, self.unscored.start) if self.unscored else self.computed

    def start_windows(self, first: int) -> None:
        self.windows, self.first_window, self.window_table = [], first, page_table([0]) * first

    def add_window(self, unit: Unit) -> None:
        self.windows.append(unit)
        self.window_table.append(unit.number)

    def keep(self, position: int, scores: Scores) -> None:
        if self.question is not None:
            kept = KeptScores(self.question, self.ids[position + 1], scores)
            self.pages[position // PAGE_SIZE].kept[position % PAGE_SIZE] = kept

    def ids_like(self, other: "Sequence") -> list[int]:
        """Its own list, rewritten to equal the other's from the page where they part. Both have ended."""
        ours, theirs = self.known, other.known
        common = bisect_left(
            range(min(len(ours), len(theirs))), True, key=lambda at: ours[at] is not theirs[at]
        )
        self.ids[common * PAGE_SIZE :] = other.ids[common * PAGE_SIZE :]
        return self.ids

    def recall(self) -> None:
        """Move past the positions that an earlier sequence has scored in the same way."""
        while self.unscored and (position := self.unscored.start) < self.stored:
            kept = self.pages[position // PAGE_SIZE].kept.get(position % PAGE_SIZE)
            if kept is None or (kept.question, kept.next_token) != (self.question, self.ids[position + 1]):
                return
            self.recalled.append(kept.scores)
            self.unscored = self.unscored[1:]


def forks(ended: list[Sequence], choices: list[tuple[int, int]]) -> list[Sequence]:
    """For each choice of a parent among `ended` and a token, a sequence that goes on from its pages.

    They take over the lists of `ended`, since copying a long context would cost more than all else.
    """
    heirs = {parent: place for place, (parent, _) in enumerate(choices)}
    childless = [each for number, each in enumerate(ended) if number not in heirs]
    children = []
    for place, (number, _) in enumerate(choices):
        parent = ended[number]
        ids = parent.ids
        if heirs[number] != place:
            ids = childless.pop().ids_like(parent) if childless else ids.copy()
        fallback = parent.fallback or len(ids)
        children.append(Sequence(parent.slot, ids, parent.root, known=parent.known, fallback=fallback))
    for child, (_, token) in zip(children, choices, strict=True):
        child.ids.append(token)
    return children
