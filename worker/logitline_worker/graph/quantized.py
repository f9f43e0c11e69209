"""Weights as integer codes with a scale for each block of inputs, and how GGUF lays those out in bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
RUN = 256  # inputs whose blocks' integer factors have one float16 in common


class Scheme(NamedTuple):
    """A value is its code times its block's scale, plus the block's offset."""

    bits: int  # of a code, which has a sign unless there are offsets
    # How a scale or an offset is kept. `uint8` is multiplied by its run's float16. So is `int8`, of which
    # each half of a block has one. `exponent` is MXFP4's, whose codes are floats of four bits.
    factor: Literal["float32", "float16", "uint8", "int8", "exponent"]
    has_offsets: bool = False
    block: int = 32

    @property
    def has_runs(self) -> bool:
        return self.factor in ("uint8", "int8")


class Fields(NamedTuple):
    """Of some rows."""

    codes: Array  # [rows, inputs]
    of_blocks: list[Array]  # each [rows, blocks]: the scales, and then any offsets or second halves' scales
    of_runs: list[Array]  # each [rows, runs], likewise


def _spread(packed: Array, bits: int, width: int) -> Array:
    """Each `width` bytes hold 8 / bits times as many codes: first those in the lowest bits, and so on."""
    groups = packed.reshape(*packed.shape[:2], -1, 1, width)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes: Array = groups >> shifts & 2**bits - 1
    return codes.reshape(len(packed), -1).view(np.int8)


def _half(blocks: Array, start: int) -> Array:
    return blocks[..., start : start + 2].view(np.float16)[..., 0]


def _five_bits(blocks: Array) -> Array:
    fifth = np.unpackbits(blocks[..., -20:-16], axis=-1, bitorder="little").reshape(len(blocks), -1)
    return _spread(blocks[..., -16:], 4, 16) + 16 * fifth.view(np.int8)


def _with_halves(count: int, codes: Callable[[Array], Array]) -> Callable[[Array], Fields]:
    """For blocks that start with so many float16."""
    return lambda blocks: Fields(
        codes(blocks[..., 2 * count :]), [_half(blocks, 2 * n) for n in range(count)], []
    )


def _mxfp4(blocks: Array) -> Fields:
    return Fields(_spread(blocks[..., 1:], 4, 16), [blocks[..., 0]], [])


def _q4_k(runs: Array) -> Fields:
    """Of 8 six-bit scales or offsets, the first four have a byte each, whose top bits are the others'."""
    rest = runs[..., 12:16]
    factors = [
        np.concatenate([own & 63, low | own >> 6 << 4], -1).reshape(len(runs), -1)
        for own, low in ((runs[..., 4:8], rest & 15), (runs[..., 8:12], rest >> 4))
    ]
    return Fields(_spread(runs[..., -128:], 4, 32), factors, [_half(runs, 0), -_half(runs, 2)])


def _q5_k(runs: Array) -> Fields:
    fields = _q4_k(runs)
    return fields._replace(codes=fields.codes + 16 * _spread(runs[..., 16:48], 1, 32))


def _q6_k(runs: Array) -> Fields:
    codes = _spread(runs[..., :128], 4, 64) + 16 * _spread(runs[..., 128:192], 2, 32) - 32
    halves = runs[..., 192:208].reshape(len(runs), -1).view(np.int8)
    return Fields(codes, [halves[:, ::2], halves[:, 1::2]], [_half(runs, 208)])


class Kind(NamedTuple):
    scheme: Scheme
    size: int  # the bytes of a block, or of a run if there are any
    split: Callable[[Array], Fields]  # takes [rows, blocks or runs, size]

    @property
    def inputs(self) -> int:
        return RUN if self.scheme.has_runs else self.scheme.block


KINDS = {
    "Q8_0": Kind(Scheme(8, "float16"), 34, _with_halves(1, lambda rest: _spread(rest, 8, 32))),
    "Q4_0": Kind(Scheme(4, "float16"), 18, _with_halves(1, lambda rest: _spread(rest, 4, 16) - 8)),
    "Q5_0": Kind(Scheme(5, "float16"), 22, _with_halves(1, lambda rest: _five_bits(rest) - 16)),
    "Q4_1": Kind(Scheme(4, "float16", True), 20, _with_halves(2, lambda rest: _spread(rest, 4, 16))),
    "Q5_1": Kind(Scheme(5, "float16", True), 24, _with_halves(2, _five_bits)),
    "Q4_K": Kind(Scheme(4, "uint8", True), 144, _q4_k),
    "Q5_K": Kind(Scheme(5, "uint8", True), 176, _q5_k),
    "Q6_K": Kind(Scheme(6, "int8"), 210, _q6_k),
    "MXFP4": Kind(Scheme(4, "exponent"), 17, _mxfp4),
}


@dataclass(frozen=True)
class Quantized:
    """Each row's bytes stand alone, so rows can be picked and reordered as they are."""

    kind: str
    data: Tensor  # uint8 [..., outputs, bytes]

    def fields(self, rows: slice) -> Fields:
        data, kind = self.data[rows].contiguous().numpy(), KINDS[self.kind]
        return kind.split(data.reshape(len(data), -1, kind.size))

    def dense(self) -> Tensor:
        import gguf  # only a quantized model waits for it

        return torch.from_numpy(gguf.dequantize(self.data.numpy(), gguf.GGMLQuantizationType[self.kind]))
