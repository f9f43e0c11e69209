"""The router's side of SHARE and UNSHARE: each shared value crosses a connection once."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import compress, count
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from logitline_protocol.codec import write_key
from logitline_protocol.lines import Begin, Command, Share, Unshare
from logitline_protocol.shared import SHARED, Ids
from logitline_protocol.values import Reference, write_ids

_SHAREABLE = (
    "bias",
    "allowed",
    "banned",
    "stop_ids",
    "ids",
    "processor_params",
    "grammar",
    "beam_stops",
    "salt",
)
_shareable_values = attrgetter(*_SHAREABLE)


@dataclass(slots=True)
class _Loan:
    reference: Reference
    value: object  # kept alive, so that its identity stays its own
    holders: int = 0


class Lender:
    """One for each connection to an engine that declares `share`. A holder is whatever makes requests."""

    def __init__(self) -> None:
        self._numbers = count()
        self._loans: dict[int, _Loan] = {}  # by identity, since a comparison would cost what sharing saves
        self._held: dict[Hashable, set[int]] = {}

    def begin(self, begin: Begin, holder: Hashable) -> list[Command]:
        """What to send in the place of this BGEN."""
        commands: list[Command] = []
        params, ids = begin.params, begin.ids
        values = _shareable_values(params)
        for key, value in compress(zip(_SHAREABLE, values, strict=True), values):
            if isinstance(value, SHARED):
                params = replace(params, **{key: self._refer(value, key, holder, commands)})
        if type(ids) is Ids:
            runs = [*ids.runs]
            for place, run in enumerate(runs):
                if getattr(run, "repeated", False):
                    runs[place] = [self._refer(run, None, holder, commands)]
            ids = Ids(*runs)
        commands.append(Begin(begin.slot, begin.max_new, ids, params))
        return commands

    def has_lent(self, holder: Hashable) -> bool:
        return holder in self._held

    def release(self, holder: Hashable) -> list[Command]:
        """What to send once the holder will begin nothing more."""
        commands: list[Command] = []
        for identity in self._held.pop(holder, ()):
            self._loans[identity].holders -= 1
            if not self._loans[identity].holders:
                commands.append(Unshare(self._loans.pop(identity).reference.number))
        return commands

    def _refer(self, value: Any, key: str | None, holder: Hashable, commands: list[Command]) -> Any:
        if (loan := self._loans.get(id(value))) is None:
            loan = self._loans[id(value)] = _Loan(Reference(next(self._numbers)), value)
            commands.append(Share(loan.reference.number, write_key(key, value) if key else write_ids(value)))
        if id(value) not in (held := self._held.setdefault(holder, set())):
            held.add(id(value))
            loan.holders += 1
        return loan.reference


def size_of(command: Command) -> int:
    """Roughly how much work it is to write the command out, in values."""
    if isinstance(command, Share):
        return len(command.text) // 8
    if not isinstance(command, Begin):
        return 1
    size = len(command.ids)
    for value in filter(None, _shareable_values(command.params)):
        size += 0 if type(value) is Reference else len(value)
    return size
