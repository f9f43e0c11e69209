"""A mixture of experts: route each row, order its copies by expert, multiply, and sum its results.

A copy's products are matmul's own sums, whatever shares its tile. No count comes to the host: grids cover the
most that a step may need, and each program finds its work from counts on the device.
"""

import torch
import triton
import triton.language as tl

from logitline_worker.backends.cuda.gather import record_columns
from logitline_worker.backends.cuda.launch import Launch, strided
from logitline_worker.backends.cuda.matmul import Copies, CudaMatrix
from logitline_worker.backends.cuda.pointwise import add_by_blocks, operand, own_block
from logitline_worker.backends.cuda.products import record_product
from logitline_worker.backends.cuda.rows import ROW_COUNT, SLOT, field
from logitline_worker.backends.cuda.rowwise import own_tile
from logitline_worker.backends.cuda.workspace import Workspace
from logitline_worker.backends.fusion import Mixture
from logitline_worker.graph.ops import Route
from logitline_worker.graph.values import Value

_INF = tl.constexpr(float("inf"))
_COPIES_TOGETHER = tl.constexpr(1024)


@triton.jit
def _route(
    rows: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    kept: tl.tensor,  # [slot, choice], the best first
    kept_stride: tl.tensor,
    scales: tl.tensor,
    CHOSEN: tl.constexpr,
    RENORMALIZED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Even a row of NaNs gets CHOSEN experts that exist, since they become addresses."""
    count = tl.load(rows + ROW_COUNT)
    row, expert, live = own_tile(count, WIDTH, ROWS, COLUMNS)
    x = tl.load(logits + row * logits_stride + expert, mask=live, other=-_INF).to(tl.float32)
    ranked, free = tl.where(x < _INF, x, _INF), live
    choices = kept + field(rows, row, SLOT) * kept_stride
    for turn in range(CHOSEN):
        top = tl.max(tl.where(free, ranked, -_INF), 1, keep_dims=True)
        best = tl.min(tl.where(free & (ranked == top), expert, COLUMNS), 1, keep_dims=True)
        free &= expert != best
        tl.store(choices + turn, best, mask=row < count)

    # A NaN counts as the highest logit, so it spoils all the weights.
    taken, powers = live & ~free, tl.exp(x - tl.max(ranked, 1, keep_dims=True))
    weights = powers / tl.sum(tl.where(taken if RENORMALIZED else live, powers, 0), 1, keep_dims=True)
    if scales is not None:
        weights *= tl.load(scales + expert, mask=expert < WIDTH, other=0)
    places = out + row * out_stride + tl.cumsum(taken.to(tl.int32), 1) - 1
    tl.store(places, expert.to(tl.float32), mask=taken)
    tl.store(places + CHOSEN, weights, mask=taken)


@triton.jit
def _experts_of(
    route: tl.tensor, route_stride: tl.tensor, copy: tl.tensor, count: tl.tensor, CHOSEN: tl.constexpr
) -> tl.tensor:
    return tl.load(route + copy // CHOSEN * route_stride + copy % CHOSEN, mask=copy < count, other=_INF)


@triton.jit
def _order(
    rows: tl.tensor,
    route: tl.tensor,
    route_stride: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    CHOSEN: tl.constexpr,
) -> None:
    """A program an expert. It counts the copies of earlier experts itself, so it waits for no other."""
    count, expert = tl.load(rows + ROW_COUNT).to(tl.int32) * CHOSEN, tl.program_id(0).to(tl.float32)
    lane, earlier = tl.arange(0, _COPIES_TOGETHER), tl.full((_COPIES_TOGETHER,), 0, tl.int32)
    for start in range(0, count, _COPIES_TOGETHER):
        earlier += (_experts_of(route, route_stride, start + lane, count, CHOSEN) < expert).to(tl.int32)
    first = tl.sum(earlier)
    end = first
    for start in range(0, count, _COPIES_TOGETHER):
        own = _experts_of(route, route_stride, start + lane, count, CHOSEN) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32)) - 1, start + lane, mask=own)
        end += tl.sum(own.to(tl.int32))
    tl.store(counts + tl.program_id(0), end - first)


@triton.jit
def _mix(
    rows: tl.tensor,
    route: tl.tensor,
    route_stride: tl.tensor,
    results: tl.tensor,  # [copy, width]
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """In the route's order."""
    row, column, exists, live = own_block(rows, width, ROWS, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for choice in tl.static_range(CHOSEN):
        weight = tl.load(route + row * route_stride + CHOSEN + choice, mask=exists, other=0)
        total += tl.load(results + (row * CHOSEN + choice) * width + column, mask=live, other=0) * weight
    tl.store(out + row * out_stride + column, total, mask=live)


def record_route(space: Workspace, op: Route, out: Value) -> None:
    space.program.add_by_rows(
        _route,
        1,
        op.logits.width,
        **strided(logits=space[op.logits], out=space[out], kept=space.holdings.cache.routed(op.state)),
        scales=space.holdings.constant(op.scales),
        CHOSEN=op.chosen,
        RENORMALIZED=op.renormalized,
    )


def record_experts(space: Workspace, op: Mixture, out: Value) -> None:
    holdings, (experts, _, gates) = space.holdings, op.down.shape
    route, chosen = space[op.route], op.route.width // 2
    order = space.scratch("order", chosen, dtype=torch.int32)
    counts = order.new_zeros(triton.next_power_of_2(experts))
    ordering = {"rows": space.rows, **strided(route=route), "order": order, "counts": counts}
    space.program.add(lambda size: Launch(_order, (experts,), **ordering, CHOSEN=chosen))

    inner = space.scratch("inner", chosen, gates, dtype=holdings.dtype).flatten(0, 1)
    own = space.scratch("inner", chosen, op.up.shape[1] // 2, dtype=holdings.dtype).flatten(0, 1)
    results = space.scratch("results", chosen, out.width).flatten(0, 1)
    up = CudaMatrix(holdings.matrix(op.up), holdings.constant(op.up_bias), op.activation, gated=True)
    down = CudaMatrix(holdings.matrix(op.down), holdings.constant(op.down_bias))
    down_site = op.site + experts if op.layers else op.site
    record_product(space, op.site, operand(space, op.x), up, own, copies=Copies(route, order, counts, chosen))
    if op.gates:  # without which `own` is `inner`
        record_columns(space, op.gates, own, inner, chosen)
    record_product(space, down_site, inner, down, results, copies=Copies(route, order, counts, 1))
    add_by_blocks(space, _mix, space[out], **strided(route=route), results=results, CHOSEN=chosen)
