"""What an engine written in Python gives the host that speaks the protocol for it."""

from typing import Any, Protocol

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


class ReadAdapter(Protocol):
    @property
    def digest(self) -> str:
        """Covers all in it that affects the bits."""


class AdaptableEngine(HostedEngine, Protocol):
    """One that declares `adapters`. They stay attached when the weights change."""

    def read_adapter(self, path: str) -> ReadAdapter:
        """Called in the host's reading thread, while steps go on. Raises LoadError."""

    def attach(self, adapter: Any) -> None:
        """Take what `read_adapter` gave, whose digest is not attached yet. May raise LoadError."""

    def detach(self, digest: str) -> None:
        """No slot uses it."""


class StagingEngine(HostedEngine, Protocol):
    """One that declares `stage`."""

    def stage(self, model: str) -> object:
        """Read and check weights, in the host's reading thread, while steps go on. Raises LoadError."""

    def switch(self, staged: Any, weight_version: str) -> None:
        """In the place of `load`, with what `stage` gave."""


Engine = HostedEngine  # its name in the first release
