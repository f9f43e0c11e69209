"""Which weights the fleet should serve, worked out so that several routers agree without talking."""

from typing import NamedTuple

from logitline_protocol.lines import Ready

INITIAL_VERSION = "default"


class WeightVersion(NamedTuple):
    model: str
    version: str

    @classmethod
    def of(cls, ready: Ready) -> "WeightVersion":
        return cls(ready.model, ready.weight_version)


class Versions:
    """Versions have no order, so the newest is the one that a replica was last seen changing to."""

    def __init__(self) -> None:
        self.current: WeightVersion | None = None  # None: all replicas serve what they started with
        self._witnessed = False  # whether a replica was seen changing to `current`
        self._superseded: set[WeightVersion] = set()
        self._seen: set[WeightVersion] = set()
        self._initial: set[WeightVersion] = set()

    def updated(self, weights: WeightVersion) -> None:
        self.current, self._witnessed = weights, True
        self._seen.add(weights)

    def changed(self, old: WeightVersion, new: WeightVersion) -> None:
        """A connected replica has loaded weights for another router.

        One that goes from old weights to other old ones is only being caught up, a little late.
        """
        was_current = self.current is None or old == self.current
        if new != old and (was_current or new not in self._seen):
            self.updated(new)

    def joined(self, weights: WeightVersion, *, current_is_served: bool) -> bool:
        """Note a new replica. True if its weights are surely old, and not another router's newest."""
        if weights.version == INITIAL_VERSION:
            self._initial.add(weights)
        if weights.version == INITIAL_VERSION or weights in self._seen:
            self._seen.add(weights)
            return True
        self._seen.add(weights)
        if not current_is_served:
            # This router is new, or was cut off during an update.
            self._superseded = self._seen - {weights}
            self.current, self._witnessed = weights, False
        return False

    def is_outdated(self, weights: WeightVersion) -> bool:
        if self.current is None or weights == self.current:
            return False
        if {weights, self.current} <= self._initial:
            return False  # after a rollback to the start, where each may have its own path to the model
        return self._witnessed or weights.version == INITIAL_VERSION or weights in self._superseded
