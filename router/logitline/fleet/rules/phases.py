"""The phases of a request, of a connection and of a weight update, and what may follow each."""

from collections.abc import Mapping, Set
from enum import Enum, auto
from typing import Generic, TypeVar

Phase = TypeVar("Phase", bound=Enum)


class ErrandPhase(Enum):
    WAITING = auto()  # for a slot, on any weights
    STARTED = auto()  # bound to one fingerprint and weight version
    PARKED = auto()  # its reader has fallen behind, so it holds no slot
    ENDED = auto()


ERRAND = {
    ErrandPhase.WAITING: {ErrandPhase.STARTED, ErrandPhase.ENDED},
    # It is free again if it loses all its slots before their first line, or is kept for an update.
    ErrandPhase.STARTED: {ErrandPhase.WAITING, ErrandPhase.PARKED, ErrandPhase.ENDED},
    ErrandPhase.PARKED: {ErrandPhase.WAITING, ErrandPhase.STARTED, ErrandPhase.ENDED},
}


class ConnectionPhase(Enum):
    SERVING = auto()
    OUTDATED = auto()  # its weights are not the fleet's
    RETIRING = auto()  # the router is letting it go
    LEAVING = auto()  # it is shutting down, or has been refused
    CLOSED = auto()


_WAYS_OUT = {ConnectionPhase.RETIRING, ConnectionPhase.LEAVING, ConnectionPhase.CLOSED}
CONNECTION = {
    ConnectionPhase.SERVING: {ConnectionPhase.OUTDATED, *_WAYS_OUT},
    ConnectionPhase.OUTDATED: {ConnectionPhase.SERVING, *_WAYS_OUT},
    ConnectionPhase.RETIRING: {ConnectionPhase.LEAVING, ConnectionPhase.CLOSED},
    ConnectionPhase.LEAVING: {ConnectionPhase.CLOSED},
}


class UpdatePhase(Enum):
    IDLE = auto()
    STAGING = auto()  # the replicas read the weights, and serve on
    DRAINING = auto()  # new requests are held, and started ones finish or are kept
    LOADING = auto()
    REVERTING = auto()  # a replica has refused, so the others go back


UPDATE = {
    UpdatePhase.IDLE: {UpdatePhase.STAGING, UpdatePhase.DRAINING},
    UpdatePhase.STAGING: {UpdatePhase.DRAINING, UpdatePhase.IDLE},
    UpdatePhase.DRAINING: {UpdatePhase.LOADING, UpdatePhase.IDLE},
    UpdatePhase.LOADING: {UpdatePhase.REVERTING, UpdatePhase.IDLE},
    UpdatePhase.REVERTING: {UpdatePhase.IDLE},
}


class IllegalTransition(Exception):
    """A fault of the router itself."""


class Life(Generic[Phase]):
    """Starts in the first phase of its table. A phase without a row is final."""

    __slots__ = ("_table", "phase")

    def __init__(self, table: Mapping[Phase, Set[Phase]]) -> None:
        self._table = table
        self.phase = next(iter(table))

    def enter(self, phase: Phase) -> None:
        """Staying is always allowed."""
        if phase is not self.phase and phase not in self._table.get(self.phase, ()):
            raise IllegalTransition(f"{phase} cannot follow {self.phase}")
        self.phase = phase
