"""What a step may compute, and what the scheduler has chosen for it."""

from dataclasses import dataclass, field

from msgspec import Struct

from logitline_worker.backends.interface import PageCopy
from logitline_worker.scheduling.sequence import Sequence


@dataclass(frozen=True)
class Budget:
    slots: int  # sequences that run at once
    step_tokens: int  # prompt positions a step
    cheap_rows: int  # drafts fill a step up to this many rows
    attended: int = 2**31  # cached positions that a step's generating sequences read, all together
    share_beside_streams: float = 0.25  # of `step_tokens`, to keep the gaps in streams short

    @property
    def reach(self) -> int:
        """The most that one step computes of one sequence."""
        return self.step_tokens + self.cheap_rows

    @property
    def rows(self) -> int:
        """The most that one step computes."""
        return self.slots + self.reach


class Work(Struct, eq=False, gc=False):
    """One sequence's part of a step."""

    sequence: Sequence
    end: int  # positions up to here are computed, and then the draft's
    scored: range  # positions whose logits are read for prompt logprobs
    samples: bool  # whether the logits of the last position, and of the draft's, are read
    draft: list[int] = []
    experts: list[list[int]] = []  # once it has run, from `unrouted` on


@dataclass(slots=True)
class Plan:
    copies: list[PageCopy] = field(default_factory=list)  # to be done first
    window_copies: list[PageCopy] = field(default_factory=list)  # likewise
    work: list[Work] = field(default_factory=list)
