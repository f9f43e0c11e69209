"""The engine's end of a transport, as the host sees it. A connection is known by a number."""

from typing import Protocol


class SetupError(Exception):
    """An engine process cannot start as it was asked to. The message is one line for the user."""


class Receiver(Protocol):
    """A listener calls these from any thread."""

    def received(self, connection: int, lines: list[str]) -> list[str]:
        """Take lines that came together, and return any to be sent back at once."""

    def lost(self, connection: int) -> None:
        """Nothing more can be sent on this connection."""

    def exhausted(self) -> None:
        """No line will come again on any connection."""


class Listener(Protocol):
    address: str

    def start(self, receiver: Receiver) -> None: ...

    def poll(self) -> None:
        """Hand over, in the caller's thread, what has arrived and has not been handed over yet."""

    def send(self, connection: int, lines: list[str]) -> None:
        """Send lines together. Does nothing on a connection that has ended."""

    def drop(self, connection: int) -> None: ...

    def close(self) -> None:
        """Deliver what was sent, and stop listening."""
