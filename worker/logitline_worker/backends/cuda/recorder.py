"""Turns each op of a pass into the launches of its kernels."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from logitline_worker.backends.cuda import heads, rowwise
from logitline_worker.backends.cuda.attention import LOG2_E, SPLITS, attend, attention_tile, merge
from logitline_worker.backends.cuda.holdings import Holdings
from logitline_worker.backends.cuda.launch import Launch, strided
from logitline_worker.backends.cuda.matmul import CudaMatrix, matmul, tile_for
from logitline_worker.backends.cuda.program import CudaProgram
from logitline_worker.backends.cuda.rows import POSITION, TOKEN
from logitline_worker.backends.fusion import AttendHeads, HeadChanges, Lookup, Matmul, StoreHeads
from logitline_worker.graph.ops import Norm
from logitline_worker.graph.values import Node, Value


class Recorder:
    """Only its `program` is kept, because a graph's weights may keep a checkpoint's files mapped."""

    def __init__(
        self, holdings: Holdings, nodes: Sequence[Node], capacity: int, buffers: Mapping[int, Tensor]
    ) -> None:
        """For these nodes and runs of up to `capacity` rows. `buffers` has one for each base."""
        tiles = (attention_tile(op, holdings.dtype).rows for op, _ in nodes if isinstance(op, AttendHeads))
        self.program = CudaProgram(holdings.device, capacity, next(tiles, capacity))
        self._holdings, self._buffers = holdings, buffers
        # Attention's own arrays serve one layer after another.
        empty = partial(torch.empty, capacity, device=holdings.device.place)
        self._scratch = cache(lambda name, *shape, dtype=torch.float32: empty(*shape, dtype=dtype))

    def __getitem__(self, value: Value | None) -> Any:
        """Its buffer, or None for none."""
        return value and self._buffers[value.base][:, value.start : value.start + value.width]

    def record(self, node: Node) -> None:
        match node.op:
            case Lookup() as op:
                self._lookup(op, node.out)
            case Norm() as op:
                self._norm(op, node.out)
            case Matmul() as op:
                self._matmul(op, node.out)
            case StoreHeads() as op:
                self._store(op)
            case AttendHeads() as op:
                self._attend(op, node.out)
            case other:
                raise NotImplementedError(type(other).__name__)

    def stash(self, values: Sequence[Value], *, restore: bool) -> None:
        for value, kept in zip(values, self._holdings.cache.stashes, strict=True):
            self.program.add_by_rows(
                rowwise.stash, 1, value.width, **strided(x=self[value]), kept=kept, RESTORE=restore
            )

    def _lookup(self, op: Lookup, out: Value) -> None:
        self.program.add_by_rows(
            rowwise.embed,
            1,
            out.width,
            table=self._holdings.matrix(op.table),
            **strided(out=self[out], onto=self[op.onto]),
            FIELD=TOKEN if op.by == "token" else POSITION,
        )

    def _norm(self, op: Norm, out: Value) -> None:
        groups = out.width // op.size
        self.program.add_by_rows(
            rowwise.normalize,
            groups,
            op.size,
            **strided(x=self[op.x], out=self[out]),
            weight=self._holdings.gains(op),
            bias=self._holdings.constant(op.bias),
            epsilon=op.epsilon,
            GROUPS=groups,
        )

    def _matmul(self, op: Matmul, out: Value) -> None:
        holdings, rows = self._holdings, self.program.rows.numbers
        matrix = CudaMatrix(holdings.matrix(op.weight), holdings.constant(op.bias), op.activation, op.gated)
        launch = partial(matmul, x=self[op.x], matrix=matrix, out=self[out], onto=self[op.onto])
        self.program.add(lambda size: launch(rows, size, tile_for(size, holdings.matmul_tiles)))

    def _store(self, op: StoreHeads) -> None:
        keys, values = self._holdings.cache[op.state]
        self.program.add_by_rows(
            heads.store_kv,
            op.state.heads,
            op.state.head_size,
            **strided(new_keys=self[op.keys], new_values=self[op.values]),
            **self._changes(op.changes),
            keys=keys,
            values=values,
            KV_HEADS=op.state.heads,
        )

    def _attend(self, op: AttendHeads, out: Value) -> None:
        holdings, program, width = self._holdings, self.program, op.state.head_size
        count, tile = op.queries.width // width, attention_tile(op, holdings.dtype)
        queries = self._scratch("queries", count, width, dtype=holdings.dtype)
        sums = self._scratch("sums", count, SPLITS.value, width)
        scales = self._scratch("scales", count, SPLITS.value, 2)
        keys, values = holdings.cache[op.state]
        program.add_by_rows(
            heads.prepare_queries,
            count,
            width,
            **strided(x=self[op.queries]),
            **self._changes(op.changes),
            queries=queries,
            HEADS=count,
        )
        program.add(
            lambda size: Launch(
                attend,
                (min(size * op.state.heads * SPLITS.value, holdings.device.programs),),
                rows=program.rows.numbers,
                queries=queries,
                keys=keys,
                values=values,
                sums=sums,
                scales=scales,
                scale=op.scale * LOG2_E.value,
                SOFTCAP=op.softcap * LOG2_E.value,
                WINDOW=op.window,
                KV_HEADS=op.state.heads,
                GROUP=count // op.state.heads,
                WIDTH=width,
                QUERIES=tile.queries,
                KEYS=tile.keys,
                COLUMNS=tile.columns,
            )
        )
        sinks = holdings.constant(op.sinks)
        program.add_by_rows(
            merge, count, width, sums=sums, scales=scales, sinks=sinks, **strided(out=self[out]), HEADS=count
        )

    def _changes(self, changes: HeadChanges) -> dict[str, Any]:
        norm, rotary = changes
        return {
            "norm": norm and self._holdings.gains(norm),
            "epsilon": norm.epsilon if norm else 0.0,
            "rotary": rotary and self._holdings.angles(rotary),
            "PAIRS": len(rotary.frequencies) if rotary else 0,
        }
