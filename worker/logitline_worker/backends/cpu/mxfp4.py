"""Panels of MXFP4 weights, which stay at their own size and are widened exactly.

    word      the codes of one output for 8 inputs, the first in the lowest bits
    block     32 inputs: 4 times 32 words, and then the 32 outputs' scales, a byte each

A weight is widened before it meets an input, so the chains are those of any other matrix.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types

from logitline_worker.backends.cpu.held import (
    HELD_ROWS,
    STREAM_AHEAD,
    Pair,
    add_input,
    held_sums,
    is_held,
    write_held,
)
from logitline_worker.backends.cpu.host import FEATURES
from logitline_worker.backends.cpu.memory import CACHE_LINE, Arena
from logitline_worker.backends.cpu.simd import (
    FLOATS,
    I32,
    INTS,
    LANES,
    Pointer,
    Record,
    call_llvm,
    emit_load,
    emit_splat,
    floats,
    inline,
    instruction,
    int32s,
    int64,
    load,
    prefetch,
    routine,
    store,
)
from logitline_worker.backends.cpu.tile import PANEL, multiply
from logitline_worker.backends.cpu.weights import NO_ESCAPES, Panels
from logitline_worker.graph.weight import Mxfp4

MXFP4 = 4  # the `bits` of a WEIGHTS record
_BLOCK, _WORD = 32, 8  # in inputs
_CODE_BYTES = _BLOCK * PANEL // 2
_BLOCK_BYTES = _CODE_BYTES + PANEL
_CHUNK = 4 * _BLOCK  # inputs widened at a time, for the L1 cache

_ONE_HALF = 0x3F000000
# The float32 of each magnitude: 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
_MAGNITUDES = [0, _ONE_HALF, *(_ONE_HALF + (code << 22) for code in range(2, 8))]


def store_mxfp4(matrix: Mxfp4, arena: Arena) -> Panels:
    outputs, blocks = matrix.scales.shape
    padding, panels = -outputs % PANEL, -(-outputs // PANEL)
    words = torch.nn.functional.pad(matrix.codes, (0, 0, 0, 0, 0, padding)).contiguous().view(torch.int32)
    scales = torch.nn.functional.pad(matrix.scales, (0, 0, 0, padding))
    data = arena.allocate((panels, blocks, _BLOCK_BYTES), np.uint8)
    target = torch.from_numpy(data)
    target[..., :_CODE_BYTES].view(torch.int32).view(panels, blocks, -1, PANEL).copy_(
        words.reshape(panels, PANEL, blocks, -1).permute(0, 2, 3, 1)
    )
    target[..., _CODE_BYTES:] = scales.reshape(panels, PANEL, blocks).transpose(1, 2)
    return Panels(panels, {"bits": MXFP4, "inputs": blocks * _BLOCK, "data": data, **NO_ESCAPES})


def _emit_values(builder: Any, codes: Any) -> Any:
    """The bits of each lane's value. A permutation is a table that ignores an index's higher bits."""

    def each(number: int) -> Any:
        return emit_splat(builder, I32(number))

    if "+avx512f" in FEATURES:
        table = INTS.llvm([*_MAGNITUDES, *(bits - 2**31 for bits in _MAGNITUDES)])
        return call_llvm(builder, "llvm.x86.avx512.permvar.si.512", INTS.llvm, table, codes)
    on_top = builder.shl(codes, each(28))
    if "+avx2" in FEATURES:
        # The table has no room for the sign. The whole code brings it, and the table cancels the code's rest.
        half = ir.VectorType(I32, LANES // 2)
        table = half([bits ^ code << 28 for code, bits in enumerate(_MAGNITUDES)])
        lanes = list(range(LANES))
        parts = [builder.shuffle_vector(codes, codes, half(part)) for part in (lanes[:8], lanes[8:])]
        found = [call_llvm(builder, "llvm.x86.avx2.permd", half, table, part) for part in parts]
        return builder.xor(builder.shuffle_vector(*found, INTS.llvm(lanes)), on_top)
    code = builder.and_(codes, each(7))
    small, large = (
        builder.mul(code, each(_ONE_HALF)),
        builder.add(builder.shl(code, each(22)), each(_ONE_HALF)),
    )
    magnitude = builder.select(builder.icmp_signed("<", code, each(2)), small, large)
    return builder.or_(magnitude, builder.and_(on_top, each(-(2**31))))


@instruction
def _values(context: Any, codes: Any) -> Any:
    """Of the code in each lane's lowest bits."""
    return FLOATS(INTS), lambda _, builder, __, values: builder.bitcast(
        _emit_values(builder, values[0]), FLOATS.llvm
    )


@instruction
def _scales(context: Any, address: Any) -> Any:
    """2^(s - 127) for 16 bytes s. That of 0 is subnormal."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        byte = ir.IntType(8)
        stored = emit_load(
            builder, builder.inttoptr(values[0], byte.as_pointer()), ir.VectorType(byte, LANES)
        )
        bits = builder.shl(builder.zext(stored, INTS.llvm), emit_splat(builder, I32(23)))
        bits = call_llvm(builder, "llvm.smax.v16i32", INTS.llvm, bits, emit_splat(builder, I32(1 << 22)))
        return builder.bitcast(bits, FLOATS.llvm)

    return FLOATS(types.int64), emit


@inline
def _scales_of(block: int) -> Pair:
    return _scales(block + _CODE_BYTES), _scales(block + _CODE_BYTES + LANES)


@inline
def _pair(words: Pointer, index: int, scales: Pair) -> Pair:
    """Of one of the 8 inputs in these 32 words."""
    low, high = load(words) >> MXFP4 * index, load(words + LANES) >> MXFP4 * index
    return _values(low) * scales[0], _values(high) * scales[1]


@inline
def _add_four(
    held: Pointer, count: int, x: Pointer, stride: int, words: Pointer, first: int, scales: Pair
) -> None:
    """Half a word's inputs, whose weights fit the registers beside the sums."""
    a, b = _pair(words, first, scales), _pair(words, first + 1, scales)
    c, d = _pair(words, first + 2, scales), _pair(words, first + 3, scales)
    for row in range(HELD_ROWS):
        if is_held(row, count):
            own = x + first + row * stride
            add_input(held, row, own[0], a)
            add_input(held, row, own[1], b)
            add_input(held, row, own[2], c)
            add_input(held, row, own[3], d)


@routine
def _stream(block: int, inputs: int, count: int, x: Pointer, stride: int, sums: Pointer) -> None:
    held = held_sums()
    for _ in range(inputs // _BLOCK):
        scales = _scales_of(block)
        prefetch(block + _CODE_BYTES + STREAM_AHEAD)
        for place in range(block, block + _CODE_BYTES, 2 * CACHE_LINE):
            prefetch(place + STREAM_AHEAD)
            prefetch(place + STREAM_AHEAD + CACHE_LINE)
            _add_four(held, count, x, stride, int32s(place), int64(0), scales)
            _add_four(held, count, x, stride, int32s(place), int64(4), scales)
            x = x + _WORD
        block += _BLOCK_BYTES
    write_held(held, sums)


@routine
def _widen(block: int, inputs: int, out: Pointer) -> None:
    """Write so many inputs as float32 [inputs, 32]."""
    for _ in range(inputs // _BLOCK):
        scales = _scales_of(block)
        for place in range(block, block + _CODE_BYTES, 2 * CACHE_LINE):
            for index in range(_WORD):
                low, high = _pair(int32s(place), index, scales)
                store(out, low)
                store(out + LANES, high)
                out = out + PANEL
        block += _BLOCK_BYTES


@inline
def sum_mxfp4(job: Record, panel: int, first: int, count: int, sums: Pointer, scratch: Pointer) -> None:
    """What matmul's `sum_panel` does for the other formats."""
    inputs, stride = job.weights.inputs, job.x_stride
    x, block = floats(job.x) + first * stride, job.weights.data + panel * (inputs // _BLOCK) * _BLOCK_BYTES
    if count <= HELD_ROWS:
        _stream(block, inputs, count, x, stride, sums)
        return
    for start in range(0, inputs, _CHUNK):
        depth = min(_CHUNK, inputs - start)
        _widen(block, depth, scratch)
        size = depth // _BLOCK * _BLOCK_BYTES
        ahead = block + _CHUNK // _BLOCK * _BLOCK_BYTES
        multiply(count, x + start, stride, scratch, depth, sums, PANEL, start == 0, ahead, size)
        block += size
