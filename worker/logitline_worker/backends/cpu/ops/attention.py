"""Records the kernels of attention.py."""

from collections.abc import Iterable
from typing import Any

from logitline_worker.backends.cpu.attention import ATTEND, KERNELS, STORE_KV, TILE_QUERIES, scratch_floats
from logitline_worker.backends.cpu.cache import head_floats
from logitline_worker.backends.cpu.ops.rowwise import norm_fields
from logitline_worker.backends.cpu.program import Program
from logitline_worker.backends.fusion import AttendHeads, StoreHeads
from logitline_worker.graph.values import Op, Value

__all__ = ["KERNELS", "RECORDERS", "tile_rows"]


def tile_rows(ops: Iterable[Op]) -> int:
    groups = [_group(op) for op in ops if isinstance(op, AttendHeads)]
    return max(TILE_QUERIES // max(groups, default=1), 1)


def _group(op: AttendHeads) -> int:
    return op.queries.width // (op.state.heads * op.state.head_size)


def _common(program: Program, op: StoreHeads | AttendHeads) -> dict[str, Any]:
    holdings, state, (norm, rotary) = program.holdings, op.state, op.changes
    return {
        "kv_heads": state.heads,
        "head_size": state.head_size,
        "norm": norm_fields(holdings, norm),
        "rotary": rotary and holdings.once(rotary, lambda: rotary.table(holdings.context)),
        "pairs": len(rotary.frequencies) if rotary else 0,
        "cache": holdings.cache[state],
        "page_floats": head_floats(state),
        "windowed": state in holdings.cache.layout.windowed,
    }


def _record_store(program: Program, op: StoreHeads, out: Value) -> None:
    program.holdings.team.reserve_scratch(op.state.head_size)
    idle = dict.fromkeys(("heads", "window", "scale", "softcap"), 0) | dict.fromkeys(("sinks", "out"))
    sources = {"x": program[op.keys], "values": program[op.values]}
    program.add(STORE_KV, "groups", op.state.heads, **_common(program, op), **sources, **idle)


def _record_attend(program: Program, op: AttendHeads, out: Value) -> None:
    program.holdings.team.reserve_scratch(scratch_floats(max(_group(op), TILE_QUERIES), op.state.head_size))
    program.add(
        ATTEND,
        "tiles",
        op.state.heads,
        **_common(program, op),
        heads=_group(op) * op.state.heads,
        window=op.window,
        scale=op.scale,
        softcap=op.softcap,
        sinks=program.holdings.constant(op.sinks),
        x=program[op.queries],
        values=None,
        out=program[out],
    )


RECORDERS = {StoreHeads: _record_store, AttendHeads: _record_attend}
