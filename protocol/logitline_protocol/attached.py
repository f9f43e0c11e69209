"""Which adapters an engine holds, and for whom."""

from collections import defaultdict

from logitline_protocol.engine import AdaptableEngine, ReadAdapter


class Attached:
    """An adapter stays while a connection holds it or a slot uses it."""

    def __init__(self, engine: AdaptableEngine) -> None:
        self._engine = engine
        self._connections: dict[str, set[int]] = {}  # by digest
        self._slots: defaultdict[str, set[int]] = defaultdict(set)
        self._used_by: dict[int, str] = {}

    def holds(self, connection: int, digest: str) -> bool:
        return connection in self._connections.get(digest, ())

    def hold(self, connection: int, adapter: ReadAdapter) -> None:
        if adapter.digest not in self._connections:
            self._engine.attach(adapter)
        self._connections.setdefault(adapter.digest, set()).add(connection)

    def let_go(self, connection: int, digest: str) -> None:
        if self.holds(connection, digest):
            self._connections[digest].remove(connection)
            self._detach_if_unused(digest)

    def forget(self, connection: int) -> None:
        for digest in list(self._connections):
            self.let_go(connection, digest)

    def open(self, slot: int, digest: str) -> None:
        self._used_by[slot] = digest
        self._slots[digest].add(slot)

    def close(self, slot: int) -> None:
        if digest := self._used_by.pop(slot, None):
            self._slots[digest].remove(slot)
            self._detach_if_unused(digest)

    def _detach_if_unused(self, digest: str) -> None:
        if not (self._connections[digest] or self._slots[digest]):
            del self._connections[digest], self._slots[digest]
            self._engine.detach(digest)
