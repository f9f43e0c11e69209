"""Tells a replica that is gone or stuck from one that is only busy."""

from logitline_protocol.lines import Status


class Liveness:
    """Time passes only through `tick`, so a router that was itself held up blames no replica."""

    def __init__(self) -> None:
        self._silent = 0.0
        self._stalled = 0.0
        self._steps = -1

    def heard(self) -> None:
        self._silent = 0.0

    def progressed(self) -> None:
        self._stalled = 0.0

    def ponged(self, status: Status) -> None:
        # A long prefill sends no lines, but its steps rise.
        if status.steps != self._steps or status.loading:
            self._stalled = 0.0
        self._steps = status.steps

    def tick(self, seconds: float, *, has_slots: bool, lease: float, stall: float) -> str | None:
        """Let time pass. Gives the reason if the replica must be given up."""
        self._silent += seconds
        self._stalled = self._stalled + seconds if has_slots else 0.0
        if self._silent > lease:
            return f"it has not answered for {lease:g} s"
        if self._stalled > stall:
            return f"it has finished no step for {stall:g} s"
        return None
