"""What adapters add to a product, in two launches that only steps with an adapter have.

    latents[row, part, rank] = x[row, a part of the inputs] . down[rank, that part]
    deltas[row, output] = (the sum of the parts * scales, in the compute type) . up[output, :]

The parts depend only on the number of inputs. Of each 16 neighbouring rows, the first with some adapter
computes all that have it, so that a prompt reads its factors once in 16 rows and no rows have to be sorted.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitline_worker.backends.cuda.adapters import DOWN, RANK_STEP, SCALES, SITE_RECORD, STEPS, UP
from logitline_worker.backends.cuda.launch import Launch, strided
from logitline_worker.backends.cuda.matmul import Copies
from logitline_worker.backends.cuda.rows import ADAPTER, LATENTS, MOST_STEPS, ROW_COUNT, field
from logitline_worker.backends.cuda.workspace import Workspace

_NEIGHBOURS = tl.constexpr(16)
_MOST_PARTS, _PART_STEP = tl.constexpr(8), 512
_RANKS_TOGETHER, _COLUMNS = tl.constexpr(32), tl.constexpr(128)


@triton.jit
def _followers(
    rows: tl.tensor,
    site: tl.tensor,
    order: tl.tensor,
    route: tl.tensor,
    route_stride: tl.tensor,
    CHOSEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The neighbours [16, 1], which of them this program computes, and their site's record, or 0 for none."""
    place = tl.program_id(0) // _NEIGHBOURS * _NEIGHBOURS + tl.arange(0, _NEIGHBOURS)
    row, exists = place.to(tl.int64), place < tl.load(rows + ROW_COUNT) * CHOSEN
    number = site.to(tl.int64)
    if order is not None:
        row = tl.load(order + place, mask=exists, other=0).to(tl.int64)
        number += tl.load(route + row // CHOSEN * route_stride + row % CHOSEN, mask=exists, other=0).to(
            tl.int64
        )
    table = field(rows, row // CHOSEN, ADAPTER)
    records = tl.where(exists & (table != 0), table + number * (8 * SITE_RECORD), 0)
    record = tl.sum(tl.where(place == tl.program_id(0), records, 0))
    alike = records == record
    earlier = tl.sum((alike & (place < tl.program_id(0))).to(tl.int32))
    return row[:, None], alike[:, None], tl.where(earlier == 0, record, 0)


@triton.jit
def _array(numbers: tl.tensor, FIELD: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """At the address in that field."""
    start = tl.load(numbers + FIELD).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(start, 16)


@triton.jit
def _most_ranks(rows: tl.tensor) -> tl.tensor:
    return tl.load(rows + MOST_STEPS) * RANK_STEP


# No site's number may get a kernel of its own.
@triton.jit(do_not_specialize=["site", "parts"])
def _latents(
    rows: tl.tensor,
    site: tl.tensor,
    order: tl.tensor,
    route: tl.tensor,
    route_stride: tl.tensor,
    parts: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.tensor,
    part_inputs: tl.tensor,
    CHOSEN: tl.constexpr,
    SHARING: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, follows, address = _followers(rows, site, order, route, route_stride, CHOSEN)
    if address == 0:
        return
    record, part = address.to(tl.pointer_type(tl.int64)), tl.program_id(1)
    ranks, down = tl.load(record + STEPS).to(tl.int32) * RANK_STEP, _array(record, DOWN, x.dtype.element_ty)
    out = _array(rows, LATENTS, tl.float32) + (row * parts + part) * _most_ranks(rows)
    depth, end = tl.arange(0, DEPTH), tl.minimum((part + 1) * part_inputs, inputs)
    for first in range(0, ranks, _RANKS_TOGETHER):
        rank = first + tl.arange(0, _RANKS_TOGETHER)[None, :]
        lefts = x + row // SHARING * x_stride + depth[None, :]
        rights = down + rank.to(tl.int64) * inputs + depth[:, None]
        total = tl.full((_NEIGHBOURS, _RANKS_TOGETHER), 0, tl.float32)
        for start in range(part * part_inputs, end, DEPTH):
            inside = depth < inputs - start
            left = tl.load(lefts + start, mask=follows & inside[None, :], other=0)
            right = tl.load(rights + start, mask=inside[:, None] & (rank < ranks), other=0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(out + rank, total, mask=follows & (rank < ranks))


@triton.jit(do_not_specialize=["site", "parts"])
def _deltas(
    rows: tl.tensor,
    site: tl.tensor,
    order: tl.tensor,
    route: tl.tensor,
    route_stride: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    CHOSEN: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Zeros, where an adapter leaves the site alone."""
    row, follows, address = _followers(rows, site, order, route, route_stride, CHOSEN)
    if address == 0:
        return
    record = address.to(tl.pointer_type(tl.int64))
    ranks = tl.load(record + STEPS).to(tl.int32) * RANK_STEP
    up, scales = _array(record, UP, DTYPE), _array(record, SCALES, tl.float32)
    part, step = tl.arange(0, _MOST_PARTS)[:, None, None], tl.arange(0, RANK_STEP)
    places = (row[None, :, :] * parts + part) * _most_ranks(rows) + step[None, None, :]
    latents, written = _array(rows, LATENTS, tl.float32) + places, follows[None, :, :] & (part < parts)
    for start in range(tl.program_id(1) * _COLUMNS, outputs, tl.num_programs(1) * _COLUMNS):
        column = (start + tl.arange(0, _COLUMNS)).to(tl.int64)[None, :]
        total = tl.full((_NEIGHBOURS, _COLUMNS), 0, tl.float32)
        for first in range(0, ranks, RANK_STEP):
            left = tl.sum(tl.load(latents + first, mask=written, other=0), 0)
            left *= tl.load(scales + first + step[None, :])
            right = tl.load(up + column * ranks + first + step[:, None], mask=column < outputs, other=0)
            total = tl.dot(left.to(DTYPE), right, total, input_precision="ieee")
        tl.store(out + row * outputs + column, total, mask=follows & (column < outputs))


def record_deltas(space: Workspace, site: int, x: Tensor, outputs: int, copies: Copies | None) -> Tensor:
    """Returns [row or copy, output], which is written only for rows that have an adapter."""
    program, inputs, chosen = space.program, x.shape[1], copies.chosen if copies else 1
    part_inputs = triton.cdiv(inputs, _MOST_PARTS.value * _PART_STEP) * _PART_STEP
    parts, blocks = triton.cdiv(inputs, part_inputs), triton.cdiv(outputs, _COLUMNS.value)
    program.rows.latents_a_rank = max(program.rows.latents_a_rank, chosen * parts)
    out = space.scratch("deltas", chosen, outputs).flatten(0, 1)
    common = {"rows": space.rows, "site": site, "parts": parts, "CHOSEN": chosen}
    common |= {"order": copies.order if copies else None, **strided(route=copies.route if copies else None)}

    def latents(size: int) -> Launch:
        return Launch(
            _latents,
            (size * chosen, parts),
            **common,
            **strided(x=x),
            inputs=inputs,
            part_inputs=part_inputs,
            SHARING=copies.sharing if copies else 1,
            DEPTH=128 if x.element_size() == 2 else 32,
        )

    def deltas(size: int) -> Launch:
        # In a prompt, one program in 16 has work. Only few rows need their columns shared out.
        shares = min(triton.cdiv(_NEIGHBOURS.value * space.holdings.device.programs, size * chosen), blocks)
        dtype = getattr(tl, str(x.dtype).removeprefix("torch."))
        grid = size * chosen, shares
        return Launch(_deltas, grid, **common, out=out, outputs=outputs, DTYPE=dtype, num_stages=1)

    program.add(latents, adapted=True)
    program.add(deltas, adapted=True)
    return out
