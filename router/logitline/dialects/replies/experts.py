"""A choice's routed experts, in the three forms that trainers read."""

import struct
from array import array

from msgspec import Struct

from logitline.core.request import Delta, Item
from logitline.dialects.replies.deferred import binary


class ExpertsObject(Struct):
    """prime-rl's form. Its client finds `data` by searching the text, so that key comes first."""

    data: bytes
    shape: tuple[int, ...]
    start: int
    dtype: str


class Routing(Struct):
    """Ids of [positions, layers, k], from the position `start`. Every supported machine is little-endian."""

    ids: "array[int]"
    shape: tuple[int, ...]
    start: int

    def as_int32(self) -> bytes:
        """SGLang's form."""
        return self._packed(4)

    def as_npy(self) -> bytes:
        """vLLM's form: a file that `numpy.load` reads."""
        size = self._size()
        header = repr({"descr": f"<u{size}", "fortran_order": False, "shape": self.shape}).encode()
        header += b" " * (-(len(header) + 11) % 64) + b"\n"
        return self._packed(size, b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header)

    def as_object(self) -> ExpertsObject:
        size = self._size()
        return ExpertsObject(self._packed(size), self.shape, self.start, f"uint{8 * size}")

    def _size(self) -> int:
        """The bytes that the largest id needs."""
        second_bytes = self.ids.tobytes()[1::4]
        return 1 if second_bytes.count(0) == len(second_bytes) else 2

    def _packed(self, size: int, header: bytes = b"") -> bytes:
        def pack(some: range) -> bytes:
            words = array({1: "B", 2: "H", 4: "i"}[size], self.ids[some.start : some.stop].tobytes())
            return words[:: 4 // size].tobytes()

        return binary(len(self.ids), 1, pack, header)


class ExpertLog:
    """Holds the experts of each choice until its end, which is when a stream gives them."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._open: dict[int, tuple[array[int], int]] = {}  # with the number of tokens

    def take(self, delta: Delta, item: Item) -> Routing | None:
        """None before the end, and after an abort that came before the whole prompt was routed."""
        if delta.experts is None or item.params.experts is None:
            return None
        ids, tokens = self._open.pop(delta.choice, (delta.experts, 0))
        if ids is not delta.experts:
            ids.extend(delta.experts)
        tokens += len(delta.ids)
        if delta.finish is None:
            self._open[delta.choice] = ids, tokens
            return None
        layers, k = self._shape
        positions = max(len(item.ids) + tokens - 1 - item.params.experts, 0)
        del ids[positions * layers * k :]  # an abort may fall between a position's experts and its token
        is_whole = len(ids) == positions * layers * k
        return Routing(ids, (positions, layers, k), item.params.experts) if is_whole else None
