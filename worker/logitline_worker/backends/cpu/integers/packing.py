"""Makes strips of a matrix."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from logitline_worker.backends.cpu.integers.rounding import round_times
from logitline_worker.backends.cpu.integers.strips import (
    ROUNDED,
    SCHEMES,
    STRIP,
    UNPACKED,
    WEIGHT_NORM,
    Strips,
    block_bytes,
    code_bytes,
    run_bytes,
)
from logitline_worker.backends.cpu.kernel import Kernel, job_type
from logitline_worker.backends.cpu.memory import Arena, address
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    bits_of,
    float32,
    floats,
    fma,
    from_bits,
    int32s,
    int64,
    lane_max,
    lane_sum,
    load,
    splat,
    where,
)
from logitline_worker.graph.quantized import KINDS, RUN, Array, Fields, Quantized

Runner = Callable[..., None]  # of one kernel's only item, with its job's fields by name

_VALUES_AT_ONCE = 2**17  # which keeps the temporary arrays in the cache
_BLOCK, _LARGEST_CODE, _LEAST_PEAK = ROUNDED.block, 2**15 - 1, 2.0**-100


def round_weights(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    """Each block as finely as the largest code and the bound on the norm allow."""
    for block in range(job.blocks):
        values, peaks, squares = floats(job.values) + block * _BLOCK, splat(_LEAST_PEAK), splat(0.0)
        for index in range(0, _BLOCK, LANES):
            size = from_bits(bits_of(load(values + index)) & 0x7FFFFFFF)
            peaks = where(size > peaks, size, peaks)
        gain = float32(_LARGEST_CODE) / lane_max(peaks)
        for index in range(0, _BLOCK, LANES):
            trial = load(values + index) * gain
            squares = fma(trial, trial, squares)
        gain /= max(math.sqrt(lane_sum(squares)) / float32(WEIGHT_NORM), float32(1))
        round_times(values, _BLOCK, gain, job.codes + 2 * block * _BLOCK)
        floats(job.scales)[block] = float32(1) / gain


def pack_words(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    """From int16 codes[count, inputs], two at a time."""
    pairs, both = int32s(job.codes), 0x10001
    for row in range(job.count):
        for block in range(job.blocks):
            words = int32s(job.out + row // LANES * job.out_stride + block * job.block_bytes) + row % LANES
            low = high = filled = int64(0)
            for step in range(job.steps):
                pair = int64(pairs[step]) & both * ((1 << job.bits) - 1)
                low, high = low | (pair & 0xFFFF) << filled, high | pair >> 16 << filled
                filled += job.bits
                if filled >= 16:
                    words[0] = low & 0xFFFF | high << 16
                    words, low, high, filled = words + LANES, low >> 16, high >> 16, filled - 16
            pairs = pairs + job.steps


_ROUND = Kernel(round_weights, job_type("blocks values codes scales"))
_PACK = Kernel(pack_words, job_type("count blocks steps bits block_bytes codes out out_stride"))
KERNELS = [_ROUND, _PACK]


def store_strips(parts: Sequence[Tensor | Quantized], arena: Arena, run: Runner, *, gated: bool) -> Strips:
    """Floats are rounded. All parts but the last are whole strips."""
    tables, memory = zip(*(_store(part, arena, run) for part in parts), strict=True)
    table = np.concatenate(tables)
    if gated:
        table = table.reshape(2, -1).T.flatten()
    schemes = [SCHEMES[number] for number in set(table["scheme"])]
    tiled = ROUNDED if ROUNDED in schemes else UNPACKED[any(scheme.has_offsets for scheme in schemes)]
    return Strips(-(-len(table) // 2), np.append(table, table[-1:].repeat(3)), tiled, memory)


def _store(matrix: Tensor | Quantized, arena: Arena, run: Runner) -> tuple[NDArray[Any], Array]:
    """STRIP records, and the memory that they point to."""

    def fields(rows: slice) -> Fields:
        return matrix.fields(rows) if isinstance(matrix, Quantized) else _rounded(matrix[rows], run)

    scheme = KINDS[matrix.kind].scheme if isinstance(matrix, Quantized) else ROUNDED
    inputs, count = fields(slice(1)).codes.shape[1], -(-len(matrix.data) // LANES)
    head, size = inputs // RUN * run_bytes(scheme), block_bytes(scheme)
    shape = {"blocks": inputs // scheme.block, "steps": scheme.block // 2, "bits": scheme.bits}
    data = arena.allocate((count, head + shape["blocks"] * size), np.uint8)
    step = max(_VALUES_AT_ONCE // (LANES * inputs), 1)
    for first in range(0, count, step):
        codes, of_blocks, of_runs = fields(slice(first * LANES, (first + step) * LANES))
        runs, blocks = np.hsplit(data[first : first + step], [head])
        run(_PACK, count=len(codes), **shape, block_bytes=size, codes=codes.astype(np.int16), out=blocks)
        blocks.reshape(len(blocks), -1, size)[..., code_bytes(scheme) :] = _by_strip(of_blocks)
        if of_runs:
            runs[:] = _by_strip(of_runs).reshape(len(runs), -1)
    strips = np.empty(count, STRIP)
    strips["scheme"], strips["block_bytes"] = SCHEMES.index(scheme), size
    strips["runs"] = address(data) + data.shape[1] * np.arange(count)
    strips["blocks"] = strips["runs"] + head
    return strips, data


def _by_strip(factors: list[Array]) -> Array:
    """Each [rows, columns], as bytes [strips, columns, 16 values of each]."""
    values = np.stack(factors, -1)
    if padding := -len(values) % LANES:
        values = np.pad(values, ((0, padding), (0, 0), (0, 0)))
    by_strip = values.reshape(-1, LANES, *values.shape[1:]).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(by_strip).reshape(*by_strip.shape[:2], -1).view(np.uint8)


def _rounded(rows: Tensor, run: Runner) -> Fields:
    values = pad(rows.float(), (0, -rows.shape[1] % _BLOCK)).contiguous()
    codes, scales = (
        np.empty(values.shape, np.int16),
        np.empty((len(rows), values.shape[1] // _BLOCK), np.float32),
    )
    run(_ROUND, blocks=scales.size, values=values, codes=codes, scales=scales)
    return Fields(codes, [scales], [])
