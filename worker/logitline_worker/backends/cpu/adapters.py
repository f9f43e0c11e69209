"""An adapter's deltas as they are stored, and their two products.

    latents[rows, ranks] = x[rows, inputs] @ down * scales    a task of its own, before the matmul
    sums[rows, 32] += latents[rows, depth] @ up[depth, 32]    for each panel, before its bias and activation

A latent is the sum of two chains of FMAs, over the first and the second half of the inputs. What an output
gains is one chain over its layer's latents. All start from 0.

Both products read steps of two vectors, each of which has inputs of its own. So no half of a step is padding,
although a usual rank is 16, and a gated panel holds two layers. Steps are float32, or words as in tile.py.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from logitline_worker.backends.cpu.held import HELD_ROWS, STREAM_AHEAD, held_sums, is_held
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
    load,
    prefetch,
    record_at,
    routine,
    splat,
    store,
)
from logitline_worker.backends.cpu.tile import PANEL
from logitline_worker.backends.cpu.weights import high_outputs, low_outputs
from logitline_worker.graph.adapters import Delta, Site

# Of one site. `vectors` counts its latents, and `starts` has the first that each 16 outputs read.
DELTAS = job_type("vectors depth step_bytes down up scales starts")
_WORDS = CACHE_LINE  # the bytes of a step in bfloat16


class CpuAdapter:
    def __init__(self, sites: Sequence[Site], deltas: Sequence[Sequence[Delta]]) -> None:
        arrays = [_arrays(site, own) if own else {} for site, own in zip(sites, deltas, strict=True)]
        sizes = (array.nbytes + CACHE_LINE for own in arrays for array in own.values())
        # One block, which huge pages can back and which goes back to the system as a whole.
        rest = self._block = allocate((sum(sizes),), np.uint8, huge=True)
        self._table = np.zeros(len(sites), DELTAS)
        for number, own in enumerate(arrays):
            for name, array in own.items():
                own[name] = rest[: array.nbytes].view(array.dtype).reshape(array.shape)
                own[name][:], rest = array, rest[array.nbytes + -array.nbytes % CACHE_LINE :]
            if own:
                down, up = own["down"], own["up"]
                sizes_there = {"vectors": len(down), "depth": up.shape[1], "step_bytes": up[0, 0].nbytes}
                self._table[number] = pack(DELTAS, **own, **sizes_there)[0]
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


@inline
def _add_chains(
    steps: int,
    step_bytes: int,
    depth: int,
    low: Pointer,
    high: Pointer,
    stride: int,
    count: int,
    sums: Pointer,
) -> None:
    held = held_sums()
    for step in range(depth):
        place = steps + step * step_bytes
        prefetch(place + STREAM_AHEAD)
        if step_bytes == _WORDS:
            words = load(int32s(place))
            first, second = low_outputs(words), high_outputs(words)
        else:
            prefetch(place + STREAM_AHEAD + CACHE_LINE)
            first, second = load(floats(place)), load(floats(place) + LANES)
        for row in range(HELD_ROWS):
            if is_held(row, count):
                own = held + row * PANEL
                store(own, fma(low[row * stride + step], first, load(own)))
                store(own + LANES, fma(high[row * stride + step], second, load(own + LANES)))
    for row in range(HELD_ROWS):
        if is_held(row, count):
            for index in row * PANEL, row * PANEL + LANES:
                store(sums + index, load(sums + index) + load(held + index))


@routine
def _add_product(
    steps: int,
    step_bytes: int,
    depth: int,
    low: Pointer,
    high: Pointer,
    stride: int,
    count: int,
    sums: Pointer,
) -> None:
    """To sums[count, 32]. A step's first vector takes its inputs from `low`, and its second from `high`."""
    if count == 1:  # which spares the loop its questions about other rows
        _add_chains(steps, step_bytes, depth, low, high, stride, 1, sums)
        return
    for row in range(0, count, HELD_ROWS):
        at = row * stride
        _add_chains(steps, step_bytes, depth, low + at, high + at, stride, count - row, sums + row * PANEL)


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
    steps = deltas.down + vector * half * deltas.step_bytes
    _add_product(steps, deltas.step_bytes, half, x, x + half, job.x_stride, piece.count, scratch)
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


@routine
def add_deltas(rows: Record, site: int, panel: int, first: int, count: int, sums: Pointer) -> None:
    """To the sums of `count` rows from `first` on."""
    stride = rows.latent_vectors * LANES
    for number in range(_first_piece_after(rows, first - ROW_GROUP), rows.piece_count):
        piece = record_at(rows.pieces, number, PIECE)
        if piece.first >= first + count:
            break
        deltas = record_at(piece.table, site, DELTAS)
        start, end = max(piece.first, first), min(piece.first + piece.count, first + count)
        if start < end and deltas.vectors:
            latents, starts = floats(rows.latents) + start * stride, int32s(deltas.starts) + 2 * panel
            steps = deltas.up + panel * deltas.depth * deltas.step_bytes
            low, high, own = latents + starts[0], latents + starts[1], sums + (start - first) * PANEL
            _add_product(steps, deltas.step_bytes, deltas.depth, low, high, stride, end - start, own)


FIND_LATENTS = Kernel(find_latents, job_type("site inputs x x_stride"))
KERNELS = [FIND_LATENTS]


def record_latents(program: Program, rows: NDArray[Any], site: int, x: Tensor) -> None:
    """`rows` is a ROWS record, with the pieces of `x`."""
    program.add_for_adapters(FIND_LATENTS, rows, rows["latent_items"], site=site, inputs=x.shape[1], x=x)
