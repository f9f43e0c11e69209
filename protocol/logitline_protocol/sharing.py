"""The router's side of SHARE and UNSHARE: each shared value crosses a connection once."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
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


@dataclass(slots=True)
class _Loan:
    reference: Reference
    value: object  # kept alive, so that its identity stays its own
    holders: int = 0


class Lender:
    """One for each connection to an engine that declares `share`. A holder is whatever makes requests."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._loans: dict[int, _Loan] = {}  # by identity, since a comparison would cost what sharing saves
        self._held: dict[Hashable, set[int]] = {}

    def begin(self, begin: Begin, holder: Hashable) -> list[Command]:
        """What to send in the place of this BGEN."""
        commands: list[Command] = []

        def refer(value: Any, key: str | None) -> Any:
            if (loan := self._loans.get(id(value))) is None:
                loan = self._loans[id(value)] = _Loan(Reference(next(self._numbers)), value)
                text = write_key(key, value) if key else write_ids(value)
                commands.append(Share(loan.reference.number, text))
            if id(value) not in (held := self._held.setdefault(holder, set())):
                held.add(id(value))
                loan.holders += 1
            return loan.reference

        params, ids = begin.params, begin.ids
        for key in _SHAREABLE:
            if isinstance(value := getattr(params, key), SHARED):
                params = replace(params, **{key: refer(value, key)})
        if isinstance(ids, Ids):
            ids = Ids(*([refer(run, None)] if getattr(run, "repeated", False) else run for run in ids.runs))
        return [*commands, Begin(begin.slot, begin.max_new, ids, params)]

    def release(self, holder: Hashable) -> list[Command]:
        """What to send once the holder will begin nothing more."""
        commands: list[Command] = []
        for identity in self._held.pop(holder, ()):
            self._loans[identity].holders -= 1
            if not self._loans[identity].holders:
                commands.append(Unshare(self._loans.pop(identity).reference.number))
        return commands


def size_of(command: Command) -> int:
    """Roughly how much work it is to write the command out, in values."""
    if isinstance(command, Share):
        return len(command.text) // 8
    if not isinstance(command, Begin):
        return 1
    values = (getattr(command.params, key) for key in _SHAREABLE)
    return len(command.ids) + sum(len(value) for value in values if not isinstance(value, Reference))
