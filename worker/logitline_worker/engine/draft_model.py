"""A small model that follows the target's sequences in a cache of its own, and can run ahead of them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_worker.backends.interface import FRESH, Backend, Carry
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.engine.runner import Runner, span_of
from logitline_worker.graph.state import pages_for
from logitline_worker.sampling.pick import Outcome, Pick
from logitline_worker.scheduling.memory import Memory
from logitline_worker.scheduling.pages import common_length
from logitline_worker.scheduling.plan import Budget, Plan, Work
from logitline_worker.scheduling.sequence import Sequence
from logitline_worker.scheduling.shelf import Unit

_SHARE_OF_THE_ROOM = 8  # its positions are small, and only a few sequences draft at a time


@dataclass(eq=False, slots=True)
class Shadow:
    """A sequence of the target's, as the draft model has it."""

    sequence: Sequence
    ahead: list[int] = field(default_factory=list)  # guesses that were computed after its ids
    state_ahead: Unit | None = None  # the recurrences after those, which must not replace its own

    @property
    def behind(self) -> int:
        return len(self.sequence.ids) - self.sequence.computed


class DraftModel:
    def __init__(
        self,
        checkpoint: Checkpoint,
        target: Checkpoint,
        backend: Backend,
        budget: Budget,
        kv_tokens: int | None,
    ) -> None:
        if len({checkpoint.tokenizer_digest, target.tokenizer_digest} - {""}) > 1:
            raise LoadError(f"the draft model {checkpoint.name} has another tokenizer than {target.name}")
        self._backend = backend = backend.for_drafts(checkpoint.is_quantized)
        with _blaming(checkpoint.name):
            self.runner = Runner(
                checkpoint, backend, budget, None, kv_tokens, lambda room: room // _SHARE_OF_THE_ROOM
            )
        self._memory = Memory(self.runner.capacity, self.runner.layout.window, budget.reach)
        self._vocabulary = self.runner.decoder.vocab_size
        self._held: set[Shadow] = set()
        self._fitted: Tensor | None = None

    def leave(self, room: int) -> int:
        """What is left for the target's cache. This one's weights are loaded, but its cache is untouched."""
        sizes = self._backend.bytes_of(self.runner.layout)
        taken = sum(count * size for count, size in zip(self.runner.capacity, sizes, strict=True))
        if taken >= room:
            raise LoadError(
                f"the draft model's cache takes {taken >> 20} MiB of the {room >> 20} that the weights "
                "leave for both: size them with --kv-tokens, or leave out --draft-model"
            )
        return room - taken

    def fit_to(self, vocabulary: int) -> None:
        """Give logits for so many ids, since the picks are the target's and models pad differently."""
        if vocabulary != self._vocabulary:
            self._fitted = self._backend.buffer(2 * self.runner.read_rows, vocabulary)

    def follow(self, shadow: Shadow, ids: list[int]) -> None:
        """`ids` only ever grow. Guesses that came true need not be computed again."""
        sequence = shadow.sequence
        new = ids[len(sequence.ids) :]
        sequence.ids += map(self._known, new)
        kept = common_length(shadow.ahead, new)
        if kept and not self._memory.states:
            self._memory.advance(Work(sequence, sequence.computed, range(0), samples=False), kept)
        self._drop_guesses(shadow)

    def hold(self, shadow: Shadow, drafted: int, needed: list[Shadow]) -> bool:
        """Returns whether it has room for so many guesses, at the expense of those that are not `needed`."""
        if self._make_room(shadow, drafted):
            return True
        for other in self._held.difference(needed):
            self.release(other)
        return self._make_room(shadow, drafted)

    def release(self, shadow: Shadow) -> None:
        if shadow in self._held:
            self._held.remove(shadow)
            self._drop_guesses(shadow)
            self._memory.release(shadow.sequence)

    def catch_up(self, shadows: list[tuple[Shadow, int]]) -> None:
        """Compute so many more positions of each."""
        works = [
            Work(shadow.sequence, shadow.sequence.computed + rows, range(0), samples=False)
            for shadow, rows in shadows
            if rows
        ]
        if states := self._memory.states:
            for work in works:
                states.aim(work.sequence)
        self.runner.extend(works)
        for work in works:
            self._memory.advance(work, 0)

    def run_ahead(self, shadows: list[tuple[Shadow, int]]) -> None:
        """Compute one more guess of each."""
        spans = []
        for shadow, token in shadows:
            sequence, carry = shadow.sequence, None
            if states := self._memory.states:
                source = shadow.state_ahead or sequence.state
                shadow.state_ahead = shadow.state_ahead or states.shelf.allocate()
                carry = Carry(source.number if source else FRESH, shadow.state_ahead.number, 1)
            shadow.ahead.append(token)
            spans.append(span_of(sequence, *self._last(shadow), carry))
        self.runner.extend_by(spans)

    def answer(self, shadows: list[Shadow], picks: list[Pick]) -> list[Outcome]:
        """For the position after the last that each has computed."""
        spans = [span_of(shadow.sequence, *self._last(shadow)) for shadow in shadows]
        return self.runner.answer(spans, picks, self._fit)

    def flush(self) -> None:
        self.runner.flush(self._memory)

    def _make_room(self, shadow: Shadow, drafted: int) -> bool:
        sequence, others = shadow.sequence, len(self._held)
        if shadow not in self._held:
            plan = Plan()
            # A refusal by `admit` costs a search of the cache for all the ids, and would at every step.
            fits = pages_for(len(sequence.ids) + drafted) + others <= self._memory.pool.available
            if not (fits and self._memory.admit(sequence, plan, others)):
                return False
            self._held.add(shadow)
            self.runner.copy(plan)
        return self._memory.grow(sequence, drafted)

    def _drop_guesses(self, shadow: Shadow) -> None:
        if self._memory.states and shadow.state_ahead:
            self._memory.states.shelf.release(shadow.state_ahead)
        shadow.ahead, shadow.state_ahead = [], None

    def _last(self, shadow: Shadow) -> tuple[int, list[int]]:
        ids = shadow.sequence.ids
        return len(ids) + len(shadow.ahead) - 1, [self._known((shadow.ahead or ids)[-1])]

    def _known(self, token: int) -> int:
        return min(token, self._vocabulary - 1)

    def _fit(self, logits: Tensor, rows: int) -> Tensor:
        if self._fitted is None:
            return logits
        shared = min(self._vocabulary, self._fitted.shape[1])
        self._fitted[:rows, :shared] = logits[:rows, :shared]
        self._fitted[:rows, shared:] = -math.inf
        return self._fitted


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"the draft model {name} cannot be used: {error}") from None
