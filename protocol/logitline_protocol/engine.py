"""What an engine written in Python gives the host that speaks the protocol for it."""

from typing import Protocol

from logitline_protocol.lines import Begin, Ready, SlotLine, Status


class LoadError(Exception):
    """A model cannot be served. The message is one line for the user."""


class HostedEngine(Protocol):
    """The host calls `status` from its own thread at any time, and all else from the main thread.

    Slot numbers are the host's own, so they are unique across connections, and a BGEN
    that gets here fits `ready`.
    """

    @property
    def ready(self) -> Ready: ...

    @property
    def busy(self) -> bool:
        """Whether any slot still awaits its DONE or ERR."""

    def begin(self, request: Begin) -> None: ...

    def stop(self, slot: int) -> None:
        """Cancel a slot, whose DONE then comes from the next step. An ended slot is ignored."""

    def step(self) -> list[SlotLine]: ...

    def status(self) -> Status: ...

    def flush(self) -> None: ...

    def load(self, model: str, weight_version: str) -> None:
        """Change the weights, or raise LoadError and keep them. Called only when not busy."""


Engine = HostedEngine  # its name in the first release
