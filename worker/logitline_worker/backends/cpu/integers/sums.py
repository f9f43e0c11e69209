"""The sums of some rounded rows with one panel, which is two strips."""

from typing import Any

from numba import types

from logitline_worker.backends.cpu.integers.rounding import CHUNK, CHUNK_BYTES, ROUNDING, SUM_DIVISOR
from logitline_worker.backends.cpu.integers.strips import STRIP, block_bytes
from logitline_worker.backends.cpu.integers.tile import (
    PREFETCH_STEPS,
    STREAM_ROWS,
    STRIPS_AT_ONCE,
    TILE_ROWS,
    TILED,
    stream,
    tile,
    unpack,
)
from logitline_worker.backends.cpu.kernel import Kernel, job_type
from logitline_worker.backends.cpu.rows import rows_of_group
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    address_of,
    float32,
    floats,
    inline,
    int16s,
    int32s,
    int64,
    record_at,
    routine,
    splat,
    store,
)
from logitline_worker.backends.cpu.tile import PANEL, tile_of

# `tiled` is the place in TILED of the form in which tiles take these strips.
INTEGERS = job_type("kernel strips tiled", x=ROUNDING)
_BLOCK_BYTES = tuple(map(block_bytes, TILED))
_STORED = len(TILED) - 1
_LONGEST_CHUNK = CHUNK + CHUNK // 4
_UNPACKED_BYTES = 2 * _LONGEST_CHUNK * LANES + 2048  # of one strip
_STREAM_PASSES = 2  # so few cannot repay writing a strip's codes out


@inline
def _following(job: Record, number: int, block: int, blocks: int) -> int:
    """The address of a strip's block or, past its last, of the strip in its place in the next panel."""
    strip = record_at(job.strips, number + 2 * (block == blocks), STRIP)
    address: int = strip.blocks + block * strip.block_bytes if block < blocks else strip.runs
    return address


# Each use of these two would emit all of its cases again.


@routine
def _tile(case: int, arguments: Any) -> None:
    tile(case, arguments)


@routine
def _unpack(strip: Record, first: int, count: int, out: int, stride: int) -> None:
    unpack(strip.scheme, (strip.blocks, strip.runs, first, count, out, stride))


@inline
def _depth(left: int, block: int) -> int:
    """A chunk of so many blocks. It takes along a short rest, which could not prefetch all of the next."""
    return left if left * block <= _LONGEST_CHUNK else CHUNK // block


@inline
def _stream_strips(job: Record, panel: int, x: int, count: int, blocks: int, out: int) -> None:
    passes = -(-count // STREAM_ROWS)
    for half in range(2):
        strip = record_at(job.strips, 2 * panel + half, STRIP)
        for number in range(passes):
            row, height = tile_of(count, passes, number)
            own, target = x + row * CHUNK_BYTES, out + 4 * (PANEL * row + LANES * half)
            arguments = own, job.x.data_stride, strip.blocks, strip.runs, blocks, target, int64(0)
            stream(strip.scheme * STREAM_ROWS + height - 1, arguments)


def sum_strips(job: Record, panel: int, first: int, count: int, sums: Pointer, scratch: Pointer) -> None:
    """Of `count` rows from `first` on, into sums[count, 32]."""
    for index in range(0, count * PANEL, LANES):
        store(sums + index, splat(0.0))
    block, stride, out = job.x.block, job.x.data_stride, address_of(sums)
    x, blocks = job.x.data + first * CHUNK_BYTES, -(-job.x.width // block)
    if count <= _STREAM_PASSES * STREAM_ROWS:
        _stream_strips(job, panel, x, count, blocks, out)
        return
    tiles, size, start = -(-count // TILE_ROWS), _BLOCK_BYTES[job.tiled], int64(0)
    low, high = record_at(job.strips, 2 * panel, STRIP), record_at(job.strips, 2 * panel + 1, STRIP)
    while start < blocks:
        depth = _depth(blocks - start, block)
        b0, b1 = low.blocks + start * size, high.blocks + start * size
        if job.tiled != _STORED:
            b0, b1 = address_of(scratch), address_of(scratch) + _UNPACKED_BYTES
            _unpack(low, start, depth, b0, size)
            _unpack(high, start, depth, b1, size)
        # Memory works while the tiles do: each prefetches its share of the next chunk.
        ahead0, ahead1 = (
            _following(job, 2 * panel, start + depth, blocks),
            _following(job, 2 * panel + 1, start + depth, blocks),
        )
        turns = depth * block // (2 * PREFETCH_STEPS)
        following = _depth(blocks - (start + depth) % blocks, block)
        step = -(-following * high.block_bytes // (tiles * turns))
        for number in range(tiles):
            row, height = tile_of(count, tiles, number)
            own = x + row * CHUNK_BYTES + start * block // CHUNK * stride
            case, target = job.tiled * TILE_ROWS + height - 1, out + 4 * PANEL * row
            _tile(case, (own, stride, b0, b1, depth, target, ahead0, ahead1, step))
            if STRIPS_AT_ONCE == 1:
                _tile(case, (own, stride, b1, b1, depth, target + 4 * LANES, ahead1, ahead1, step))
            ahead0, ahead1 = ahead0 + turns * step, ahead1 + turns * step
        start += depth


@inline
def entry_of(job: Record, rows: Record, row: int) -> int:
    """A row's place in a table that starts at entry `first`, or the nearest that the table has."""
    entry: int = int64(int32s(rows.positions if job.by_position else rows.tokens)[row]) - job.first
    return min(max(entry, 0), int64(job.last))


def look_up_strips(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    """Embedding. The table is stored like any matrix, so that a tied output head needs no second copy."""
    for row in rows_of_group(rows, item):
        number, column = divmod(entry_of(job, rows, row), LANES)
        out, onto = floats(job.out) + row * job.out_stride, floats(job.onto) + row * job.onto_stride
        for start in range(0, job.width, job.block):
            _unpack(
                record_at(job.strips, number, STRIP),
                start // job.block,
                int64(1),
                address_of(scratch),
                int64(0),
            )
            factors = scratch + job.block * LANES // 2 + column
            scale, offset = factors[0], factors[LANES] * float32(1 / SUM_DIVISOR)
            for index in range(min(job.block, job.width - start)):
                code = int16s(address_of(scratch))[2 * (index // 2 * LANES + column) + index % 2]
                value = float32(code) * scale + offset
                out[start + index] = onto[start + index] + value if job.onto else value


_FLOATS = types.CPointer(types.float32)
SUM_STRIPS = Kernel(sum_strips, INTEGERS, (types.int64, types.int64, types.int64, _FLOATS, _FLOATS))
LOOK_UP_STRIPS = Kernel(
    look_up_strips, job_type("strips block width by_position first last onto onto_stride out out_stride")
)
KERNELS = [SUM_STRIPS, LOOK_UP_STRIPS]
