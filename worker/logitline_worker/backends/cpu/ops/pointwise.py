"""Sums, products and activations that no matmul has absorbed. An item is a group of rows."""

from logitline_worker.backends.cpu.activations import ACTIVATION, activate, activation_fields, gate
from logitline_worker.backends.cpu.kernel import Kernel, job_type
from logitline_worker.backends.cpu.program import Program
from logitline_worker.backends.cpu.rows import rows_of_group
from logitline_worker.backends.cpu.simd import LANES, Pointer, Record, floats, load, store
from logitline_worker.graph.ops import Activate
from logitline_worker.graph.values import Add, Multiply, Scale, Value

_ADD, _MULTIPLY, _BY_COLUMN, _SCALE, _ACTIVATE, _GATE = range(6)


def pointwise(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    kind = job.kind
    for row in rows_of_group(rows, item):
        x, y = floats(job.x) + row * job.x_stride, floats(job.y) + row * job.y_stride
        out = floats(job.out) + row * job.out_stride
        for index in range(0, job.width, LANES):
            value = load(x + index)
            if kind == _ADD:
                value = value + load(y + index)
            elif kind == _MULTIPLY:
                value = value * load(y + index)
            elif kind == _BY_COLUMN:
                value = value * y[0]
            elif kind == _SCALE:
                value = value * job.factor
            elif kind == _ACTIVATE:
                value = activate(job.activation, value)
            else:
                value = gate(job.activation, value, load(x + job.width + index))
            store(out + index, value)


_POINTWISE = Kernel(
    pointwise, job_type("kind width x x_stride y y_stride out out_stride", "factor", activation=ACTIVATION)
)


def _record(program: Program, op: Add | Multiply | Scale | Activate, out: Value) -> None:
    match op:
        case Add():
            kind = _ADD
        case Multiply():
            kind = _MULTIPLY if op.y.width == out.width else _BY_COLUMN
        case Scale():
            kind = _SCALE
        case Activate():
            kind = _GATE if op.gated else _ACTIVATE
    program.add(
        _POINTWISE,
        "groups",
        1,
        kind=kind,
        width=out.width,
        x=program[op.x],
        y=program[getattr(op, "y", None)],
        out=program[out],
        factor=getattr(op, "factor", 1),
        activation=activation_fields(getattr(op, "activation", None)),
    )


KERNELS = [_POINTWISE]
RECORDERS = dict.fromkeys((Add, Multiply, Scale, Activate), _record)
