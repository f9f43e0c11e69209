"""Spreads a burst of lines over steps, such as the results of a beam search."""

from collections import defaultdict, deque

from logitline_protocol.lines import Experts, Live, Logprob, PromptLogprob, SlotLine

_VALUES_A_STEP = 2**17  # about a tenth of a second of encoding
_LINE = 4  # values that cost as much as a line without any


class Backlog:
    """It is false while it is empty."""

    def __init__(self) -> None:
        self._waiting: defaultdict[int, deque[SlotLine]] = defaultdict(deque)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def exchange(self, new: list[SlotLine]) -> list[SlotLine]:
        """The lines to send now. Slots with few go first, and each slot's stay in order."""
        if not self._waiting and sum(map(_size, new)) <= _VALUES_A_STEP:
            return new
        for line in new:
            self._waiting[line.slot].append(line)
        due, room = [], _VALUES_A_STEP
        for slot, lines in sorted(
            self._waiting.items(), key=lambda entry: _size(entry[1][0]) * len(entry[1])
        ):
            while lines and room > 0:
                due.append(lines.popleft())
                room -= _size(due[-1])
            if not lines:
                del self._waiting[slot]
        return due


def _size(line: SlotLine) -> int:
    if isinstance(line, Logprob | PromptLogprob):
        return _LINE + len(line.scores.top_ids) + len(line.scores.named_ids)
    return _LINE + len(line.ids) // _LINE if isinstance(line, Experts | Live) else _LINE
