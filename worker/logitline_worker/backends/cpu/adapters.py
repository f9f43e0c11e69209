"""An adapter's deltas as they are stored, and their two products.

    latents[rows, ranks] = x[rows, inputs] @ down * scales    a task of its own, before the matmul
    sums[rows, 32] += latents[rows, depth] @ up[depth, 32]    for each panel, before its bias and activation

A latent is the sum of two chains of FMAs, over the first and the second half of the inputs. What an output
gains is one chain over its layer's latents. All start from 0.

Both products read steps of two vectors, each of which has inputs of its own. So no half of a step is padding,
although a usual rank is 16, and a gated panel holds two layers. Steps are float32, or words as in tile.py.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from logitline_worker.backends.cpu.held import HELD_ROWS, STREAM_AHEAD, held_sums
from logitline_worker.backends.cpu.kernel import Kernel, job_type, pack
from logitline_worker.backends.cpu.memory import CACHE_LINE, address, allocate
from logitline_worker.backends.cpu.program import Program, interleaved
from logitline_worker.backends.cpu.rows import PIECE, ROW_GROUP
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    floats,
    fma,
    inline,
    int32s,
    int64,
    load,
    prefetch,
    record_at,
    routine,
    splat,
    store,
)
from logitline_worker.backends.cpu.tile import LISTED_BYTES, PANEL
from logitline_worker.backends.cpu.weights import high_outputs, low_outputs
from logitline_worker.graph.adapters import Delta, Site

# Of one site. `vectors` counts its latents, and `starts` has the first that each 16 outputs read.
DELTAS = job_type("vectors depth step_bytes down down_bytes up scales starts")
MOST_LISTED = 2048  # half an L2 cache
_TOGETHER = min(HELD_ROWS, 4)  # rows, which are then enough to hide the latency of an FMA
_WORDS = CACHE_LINE  # the bytes of a step in bfloat16


class CpuAdapter:
    def __init__(self, sites: Sequence[Site], deltas: Sequence[Sequence[Delta]]) -> None:
        arrays = [_arrays(site, own) if own else {} for site, own in zip(sites, deltas, strict=True)]
        sizes = (array.nbytes + CACHE_LINE for own in arrays for array in own.values())
        # One block, which huge pages can back and which goes back to the system as a whole.
        rest = self._block = allocate((sum(sizes),), np.uint8, huge=True)
        self._table = np.zeros(len(sites) + 1, DELTAS)  # the last site too looks at its next
        for number, own in enumerate(arrays):
            for name, array in own.items():
                own[name] = rest[: array.nbytes].view(array.dtype).reshape(array.shape)
                own[name][:], rest = array, rest[array.nbytes + -array.nbytes % CACHE_LINE :]
            if own:
                down, up = own["down"], own["up"]
                sizes_there = {"vectors": len(down), "depth": up.shape[1], "step_bytes": up[0, 0].nbytes}
                self._table[number] = pack(DELTAS, **own, **sizes_there, down_bytes=down.nbytes)[0]
        self.table, self.vectors = address(self._table), int(self._table["vectors"].max())


def _arrays(site: Site, deltas: Sequence[Delta]) -> dict[str, NDArray[Any]]:
    """The latents of a site's layers lie side by side, and each output reads only those near its own."""
    down = torch.cat([delta.down for delta in deltas])
    scales = torch.cat([torch.full((len(delta.down),), delta.scale) for delta in deltas])
    ranks, first = len(down), 0
    up = torch.zeros(site.outputs, ranks)
    # Of each output's latents. One without any has an empty range that widens no neighbour's.
    firsts, ends = torch.full((site.outputs,), ranks), torch.zeros(site.outputs, dtype=torch.int64)
    for delta in deltas:
        outputs, end = slice(delta.start, delta.start + len(delta.up)), first + len(delta.down)
        up[outputs, first:end], ends[outputs] = delta.up, end
        firsts[outputs].clamp_(max=first)
        first = end

    def by_vector(values: Tensor, filler: int = 0) -> Tensor:
        values = (interleaved(values) if site.gated else values).reshape(site.outputs, -1)
        return torch.unflatten(pad(values, (0, 0, 0, -site.outputs % PANEL), value=filler), 0, (-1, LANES))

    firsts, ends = by_vector(firsts, ranks).amin((1, 2)), by_vector(ends).amax((1, 2))
    depth = int((ends - firsts).max())
    starts = firsts.clamp(max=ranks - depth)
    up = by_vector(up).gather(2, (starts[:, None, None] + torch.arange(depth)).expand(-1, LANES, -1))
    # Both as [vector of latents or panel, step, which vector, lane].
    up = up.view(-1, 2, LANES, depth).permute(0, 3, 1, 2)
    down = pad(down, (0, 0, 0, -ranks % LANES)).view(-1, LANES, 2, site.inputs // 2).permute(0, 3, 2, 1)
    if all(each.bfloat16().float().equal(each) for each in (down, up)):
        down, up = (each.bfloat16().view(torch.int16).mT for each in (down, up))
    parts = {"down": down, "up": up, "scales": pad(scales, (0, -ranks % LANES)), "starts": starts.int()}
    return {name: tensor.numpy() for name, tensor in parts.items()}


class _Steps(NamedTuple):
    address: int
    size: int  # of one, in bytes
    depth: int
    ahead: int  # bytes from a read to its prefetch


@inline
def _add_chains(
    steps: _Steps, size: int, low: Pointer, high: Pointer, stride: int, rows: int, sums: Pointer
) -> None:
    held = held_sums()
    for step in range(steps.depth):
        place = steps.address + step * size
        if steps.ahead:
            for line in range(0, size, CACHE_LINE):
                prefetch(place + steps.ahead + line)
        if size == _WORDS:
            words = load(int32s(place))
            first, second = low_outputs(words), high_outputs(words)
        else:
            first, second = load(floats(place)), load(floats(place) + LANES)
        for row in range(rows):
            own = held + row * PANEL
            store(own, fma(low[row * stride + step], first, load(own)))
            store(own + LANES, fma(high[row * stride + step], second, load(own + LANES)))
    for index in range(0, rows * PANEL, LANES):
        store(sums + index, load(sums + index) + load(held + index))


@inline
def _add_rows(steps: _Steps, low: Pointer, high: Pointer, stride: int, rows: int, sums: Pointer) -> None:
    """`rows` is a constant, and so is the size from here on."""
    if steps.size == _WORDS:
        _add_chains(steps, _WORDS, low, high, stride, rows, sums)
    else:
        _add_chains(steps, 2 * _WORDS, low, high, stride, rows, sums)


@inline
def _add_product(steps: _Steps, low: Pointer, high: Pointer, stride: int, count: int, sums: Pointer) -> None:
    """To sums[count, 32]. A step's first vector takes its inputs from `low`, and its second from `high`."""
    while count >= _TOGETHER:
        _add_rows(steps, low, high, stride, _TOGETHER, sums)
        low, high = low + _TOGETHER * stride, high + _TOGETHER * stride
        count, sums = count - _TOGETHER, sums + _TOGETHER * PANEL
    for row in range(count):
        _add_rows(steps, low + row * stride, high + row * stride, stride, 1, sums + row * PANEL)


def find_latents(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    """An item is one vector of latents for one piece of the rows."""
    number, vector = divmod(item, rows.latent_vectors)
    piece = record_at(rows.pieces, number, PIECE)
    deltas = record_at(piece.table, job.site, DELTAS)
    if vector >= deltas.vectors:
        return
    half, x = job.inputs // 2, floats(job.x) + piece.first * job.x_stride
    for index in range(0, piece.count * PANEL, LANES):
        store(scratch + index, splat(0.0))
    steps = _Steps(deltas.down + vector * half * deltas.step_bytes, deltas.step_bytes, half, STREAM_AHEAD)
    _add_product(steps, x, x + half, job.x_stride, piece.count, scratch)
    scales = load(floats(deltas.scales) + vector * LANES)
    for row in range(piece.count):
        total = load(scratch + row * PANEL) + load(scratch + row * PANEL + LANES)
        store(
            floats(rows.latents) + ((piece.first + row) * rows.latent_vectors + vector) * LANES,
            total * scales,
        )


@inline
def _first_piece_after(rows: Record, row: int) -> int:
    low, high = 0, rows.piece_count
    while low < high:
        middle = (low + high) // 2
        if record_at(rows.pieces, middle, PIECE).first <= row:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _list(start: int, end: int, listed: Pointer, count: int) -> int:
    for place in range(start, min(end, start + (MOST_LISTED - count) * LISTED_BYTES), LISTED_BYTES):
        listed[count] = place
        count += 1
    return count


@routine
def list_reads(
    rows: Record, site: int, panel: int, panels: int, first: int, count: int, listed: Pointer
) -> int:
    """What to prefetch while a panel is summed: its deltas, and its share of what the next latents need.

    Each adapter serves few rows, so by themselves both products would only wait for memory.
    """
    length: int = int64(0)
    table = 0
    for number in range(_first_piece_after(rows, first - ROW_GROUP), rows.piece_count):
        piece = record_at(rows.pieces, number, PIECE)
        if piece.first >= first + count:
            break
        if piece.table != table:
            table = piece.table
            own, coming = record_at(table, site, DELTAS), record_at(table, site + 1, DELTAS)
            size, share = (
                own.depth * own.step_bytes,
                -(-coming.down_bytes // (panels * LISTED_BYTES)) * LISTED_BYTES,
            )
            length = _list(own.up + panel * size, own.up + (panel + 1) * size, listed, length)
            end = min((panel + 1) * share, coming.down_bytes)
            length = _list(coming.down + panel * share, coming.down + end, listed, length)
    return length


@routine
def add_deltas(
    rows: Record, site: int, panel: int, first: int, count: int, sums: Pointer, were_listed: bool
) -> None:
    """To the sums of `count` rows from `first` on."""
    stride, ahead = rows.latent_vectors * LANES, 0 if were_listed else STREAM_AHEAD
    for number in range(_first_piece_after(rows, first - ROW_GROUP), rows.piece_count):
        piece = record_at(rows.pieces, number, PIECE)
        if piece.first >= first + count:
            break
        deltas = record_at(piece.table, site, DELTAS)
        start, end = max(piece.first, first), min(piece.first + piece.count, first + count)
        if start < end and deltas.vectors:
            latents, starts = floats(rows.latents) + start * stride, int32s(deltas.starts) + 2 * panel
            steps = _Steps(
                deltas.up + panel * deltas.depth * deltas.step_bytes, deltas.step_bytes, deltas.depth, ahead
            )
            low, high, own = latents + starts[0], latents + starts[1], sums + (start - first) * PANEL
            _add_product(steps, low, high, stride, end - start, own)


FIND_LATENTS = Kernel(find_latents, job_type("site inputs x x_stride"))
KERNELS = [FIND_LATENTS]


def record_latents(program: Program, rows: NDArray[Any], site: int, x: Tensor) -> None:
    """`rows` is a ROWS record, with the pieces of `x`."""
    program.add_for_adapters(FIND_LATENTS, rows, rows["latent_items"], site=site, inputs=x.shape[1], x=x)
