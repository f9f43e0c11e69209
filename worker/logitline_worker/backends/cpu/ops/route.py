"""Each row's experts and their weights. An item is a group of rows.

A weight is exp(logit - the highest), over a total, times the expert's scale. The total of all experts runs
over 16 lanes, which are then folded; that of the chosen ones runs in rising order.
"""

import math

from logitline_worker.backends.cpu.kernel import Kernel, job_type
from logitline_worker.backends.cpu.maths import exp
from logitline_worker.backends.cpu.program import Program
from logitline_worker.backends.cpu.rows import page_of, rows_of_group
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    float32,
    floats,
    inline,
    int32s,
    lane_numbers,
    lane_sum,
    load,
    splat,
    store,
    where,
)
from logitline_worker.graph.ops import Route
from logitline_worker.graph.state import PAGE_SIZE
from logitline_worker.graph.values import Value


@inline
def _choose(job: Record, logits: Pointer, taken: Pointer, kept: Pointer) -> float:
    """Mark and keep the best experts, and return the highest logit. Even with NaN, enough are marked."""
    for expert in range(job.experts):
        taken[expert] = 0
    highest = logits[0]
    for turn in range(job.chosen):
        best, its_logit = -1, logits[0]
        for expert in range(job.experts):
            if taken[expert] == 0 and (best < 0 or logits[expert] > its_logit):
                best, its_logit = expert, logits[expert]
        taken[best], kept[turn] = 1, best
        if turn == 0:
            highest = its_logit
    return highest  # type: ignore[no-any-return]


def route(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    taken, powers = scratch, scratch + job.experts
    for row in rows_of_group(rows, item):
        logits, out = floats(job.logits) + row * job.logits_stride, floats(job.out) + row * job.out_stride
        position = int32s(rows.positions)[row]
        page = floats(job.kept) + page_of(rows, rows.tables, row, position) * job.kept_stride
        highest, totals = (
            _choose(job, logits, taken, page + position % PAGE_SIZE * job.position_stride),
            splat(0.0),
        )
        for first in range(0, job.experts, LANES):
            power = where(lane_numbers(first) < job.experts, exp(load(logits + first) - highest), 0.0)
            store(powers + first, power)
            totals = totals + power
        total, chosen_total, place = lane_sum(totals), float32(0), 0
        for expert in range(job.experts):
            if taken[expert] != 0:
                out[place] = expert
                chosen_total, place = chosen_total + powers[expert], place + 1
        # A NaN spoils the row even if its expert was passed over.
        if job.renormalized and not math.isnan(total):
            total = chosen_total
        for place in range(job.chosen):
            expert = int(out[place])
            weight = powers[expert] / total
            out[job.chosen + place] = weight * floats(job.scales)[expert] if job.scales else weight


_ROUTE = Kernel(
    route,
    job_type(
        "experts chosen renormalized scales logits logits_stride out out_stride "
        "kept kept_stride position_stride"
    ),
)


def _record(program: Program, op: Route, out: Value) -> None:
    program.holdings.team.reserve_scratch(2 * op.logits.width + LANES)
    kept = program.holdings.cache.routed(op.state)
    program.add(
        _ROUTE,
        "groups",
        1,
        experts=op.logits.width,
        chosen=op.chosen,
        renormalized=op.renormalized,
        scales=program.holdings.constant(op.scales),
        logits=program[op.logits],
        out=program[out],
        kept=kept,
        position_stride=kept.strides[1] // kept.itemsize,
    )


KERNELS = [_ROUTE]
RECORDERS = {Route: _record}
