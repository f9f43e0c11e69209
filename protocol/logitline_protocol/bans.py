"""Which ids the key `banned` masks after an output."""

from collections.abc import Iterable, Iterator, Sequence

from logitline_protocol.shared import shared


class Bans:
    """A trie of what precedes each banned id, read backwards: a look-up costs the length of its match."""

    def __init__(self, banned: Iterable[Sequence[int]]) -> None:
        self._children: dict[tuple[int, int], int] = {}  # by node and id; the root is node 0
        masked: dict[int, set[int]] = {}
        for *before, last in banned:
            node = 0
            for token in reversed(before):
                node = self._children.setdefault((node, token), len(self._children) + 1)
            masked.setdefault(node, set()).add(last)
        self._masked = {node: shared(tuple(ids)) for node, ids in masked.items()}

    def after(self, output: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """The masked ids, in groups. A large one is a shared value, so what is derived from it is kept."""
        node: int | None = 0
        earlier = reversed(output)
        while node is not None:
            if node in self._masked:
                yield self._masked[node]
            node = self._children.get((node, next(earlier, -1)))
