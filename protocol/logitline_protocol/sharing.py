"""The router's side of SHARE and UNSHARE: each shared value crosses a connection once."""

import itertools
from collections.abc import Hashable
from typing import Any

from msgspec.structs import replace

from logitline_protocol.codec import write_key
from logitline_protocol.lines import Begin, Command, Share, Unshare
from logitline_protocol.shared import SHARED, Ids, runs_of
from logitline_protocol.values import Reference, write_ids

_SHAREABLE = ("bias", "allowed", "stop_ids", "ids", "processor_params", "grammar", "beam_stops", "salt")


class Lender:
    """One for each connection to an engine that declares `share`. A holder is whatever makes requests."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        # By identity, since a comparison would cost what sharing saves. Keeping the value keeps that unique.
        self._lent: dict[Hashable, dict[int, tuple[Reference, object]]] = {}

    def begin(self, begin: Begin, holder: Hashable) -> list[Command]:
        """What to send in the place of this BGEN."""
        commands: list[Command] = []

        def refer(value: Any, key: str | None) -> Any:
            lent = self._lent.setdefault(holder, {})
            if id(value) not in lent:
                number = next(self._numbers)
                lent[id(value)] = Reference(number), value
                commands.append(Share(number, write_key(key, value) if key else write_ids(value)))
            return lent[id(value)][0]

        params, ids = begin.params, begin.ids
        for key in _SHAREABLE:
            if isinstance(value := getattr(params, key), SHARED):
                params = replace(params, **{key: refer(value, key)})
        if isinstance(ids, Ids):
            ids = Ids(*([refer(run, None)] if isinstance(run, SHARED) else run for run in runs_of(ids)))
        return [*commands, Begin(begin.slot, begin.max_new, ids, params)]

    def release(self, holder: Hashable) -> list[Command]:
        """What to send once the holder will begin nothing more."""
        return [Unshare(reference.number) for reference, _ in self._lent.pop(holder, {}).values()]


def size_of(command: Command) -> int:
    """Roughly how much work it is to write the command out, in values."""
    if isinstance(command, Share):
        return len(command.text) // 8
    if not isinstance(command, Begin):
        return 1
    values = (getattr(command.params, key) for key in _SHAREABLE)
    return len(command.ids) + sum(len(value) for value in values if not isinstance(value, Reference))
