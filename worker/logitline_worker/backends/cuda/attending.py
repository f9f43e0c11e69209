"""The launches that store keys and values and attend to them, and the trial of attention's tiles."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from logitline_worker.backends.cuda import heads
from logitline_worker.backends.cuda.attention import LOG2_E, SPLITS, attend, merge
from logitline_worker.backends.cuda.holdings import Holdings
from logitline_worker.backends.cuda.launch import Launch, strided
from logitline_worker.backends.cuda.rows import SLOT, TILE_PAGES, TILE_WINDOW_PAGES, WINDOW_SLOT, Rows
from logitline_worker.backends.cuda.tiles import (
    LONG_STEP,
    AttentionTile,
    AttentionTiles,
    attention_keys,
    attention_tiles,
    standard_attention,
)
from logitline_worker.backends.cuda.workspace import Workspace
from logitline_worker.backends.fusion import AttendHeads, HeadChanges, StoreHeads
from logitline_worker.backends.interface import Span
from logitline_worker.graph.ops import Rotate
from logitline_worker.graph.state import PAGE_SIZE
from logitline_worker.graph.values import Value

_TRIAL_PAGES, _TRIAL_ROWS = 4, 8  # at least two blocks of keys


class Scoring(NamedTuple):
    """What layers that share a kernel have in common."""

    kv_heads: int
    group: int
    width: int
    scale: float
    softcap: float
    window: int
    has_window_pages: bool

    @classmethod
    def of(cls, op: AttendHeads, holdings: Holdings) -> "Scoring":
        kv_heads, width = op.state.heads, op.state.head_size
        group, windowed = op.queries.width // (kv_heads * width), op.state in holdings.cache.layout.windowed
        return cls(kv_heads, group, width, op.scale, op.softcap, op.window, windowed)

    def queries_in(self, tile: AttentionTile) -> int:
        return max(tile.queries, int(triton.next_power_of_2(self.group)))

    def rows_in(self, tile: AttentionTile) -> int:
        return self.queries_in(tile) // self.group

    def launch(self, tile: AttentionTile, programs: int, taken: range, **arrays: Tensor) -> Launch:
        """For those of the run's tiles whose number of rows is in `taken`."""
        return Launch(
            attend,
            (programs,),
            **arrays,
            scale=self.scale * LOG2_E.value,
            fewest=taken.start,
            most=taken.stop - 1,
            PAGES=TILE_WINDOW_PAGES if self.has_window_pages else TILE_PAGES,
            SOFTCAP=self.softcap * LOG2_E.value,
            WINDOW=self.window,
            KV_HEADS=self.kv_heads,
            GROUP=self.group,
            WIDTH=self.width,
            QUERIES=self.queries_in(tile),
            KEYS=attention_keys(arrays["keys"].dtype, self.width),
            COLUMNS=triton.next_power_of_2(self.width),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


@cache
def trial_sums(scoring: Scoring, tile: AttentionTile, dtype: torch.dtype, place: torch.device) -> Tensor:
    """What the tile makes of a few random rows, on the host."""
    rows, pages, count = Rows(_TRIAL_ROWS, _TRIAL_ROWS, place), range(_TRIAL_PAGES), scoring.kv_heads
    rows.fill([Span(_TRIAL_PAGES * PAGE_SIZE - _TRIAL_ROWS, [0] * _TRIAL_ROWS, pages, pages)])
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    queries = normal(_TRIAL_ROWS, count * scoring.group, scoring.width)
    # Scores of about 1, so that every key counts.
    queries = (queries / (scoring.scale * scoring.width**0.5)).to(place, dtype)
    keys, values = normal(2, _TRIAL_PAGES, count, PAGE_SIZE, scoring.width).to(place, dtype)
    sums, scales = (
        torch.zeros(*queries.shape[:2], SPLITS.value, width, device=place) for width in (scoring.width, 2)
    )
    arrays = {"queries": queries, "keys": keys, "values": values, "sums": sums, "scales": scales}
    scoring.launch(tile, count, range(1, _TRIAL_ROWS + 1), rows=rows.numbers, **arrays)()
    return torch.cat([sums[:, :, 0], scales[:, :, 0]], -1).cpu()


def agreeing_attention(scoring: Scoring, dtype: torch.dtype, place: torch.device) -> AttentionTiles:
    """The table's tiles if they give the standard one's bits on this device, or else that."""
    standard, sums = standard_attention(dtype, scoring.width), partial(trial_sums, dtype=dtype, place=place)
    return AttentionTiles._make(
        tile if tile == standard or torch.equal(sums(scoring, tile), sums(scoring, standard)) else standard
        for tile in attention_tiles(dtype, scoring.width)
    )


def tile_rows(op: AttendHeads, holdings: Holdings) -> int:
    """The most rows that this layer takes together."""
    scoring = Scoring.of(op, holdings)
    return max(map(scoring.rows_in, agreeing_attention(scoring, holdings.dtype, holdings.device.place)))


def record_attention(space: Workspace, op: AttendHeads, out: Value) -> None:
    holdings, program, scoring = space.holdings, space.program, Scoring.of(op, space.holdings)
    count, width = scoring.kv_heads * scoring.group, scoring.width
    queries = space.scratch("queries", count, width, dtype=holdings.dtype)
    sums = space.scratch("sums", count, SPLITS.value, width)
    scales = space.scratch("scales", count, SPLITS.value, 2)
    _change_heads(space, op.queries, op.changes, width, queries.flatten(1))

    keys, values = holdings.cache[op.state]
    arrays = {"queries": queries, "keys": keys, "values": values, "sums": sums, "scales": scales}
    short, long = agreeing_attention(scoring, holdings.dtype, holdings.device.place)
    most = program.rows.tile_rows
    few = most if long == short else scoring.rows_in(short)

    def launch(size: int, tile: AttentionTile, fewest: int, most: int) -> Launch:
        programs = min(size * scoring.kv_heads * SPLITS.value, holdings.device.programs)
        return scoring.launch(tile, programs, range(fewest, min(most, size) + 1), rows=space.rows, **arrays)

    program.add(lambda size: launch(size, short, 1, few if size > LONG_STEP else most))
    program.add(lambda size: launch(size, long, few + 1, most) if size > LONG_STEP and few < most else None)
    program.add_by_rows(
        merge,
        count,
        width,
        sums=sums,
        scales=scales,
        sinks=holdings.constant(op.sinks),
        **strided(out=space[out]),
        WINDOW=op.window,
        HEADS=count,
    )


def record_store(space: Workspace, op: StoreHeads, out: Value) -> None:
    keys, values = space.holdings.cache[op.state]
    space.program.add_by_rows(
        heads.store_kv,
        op.state.heads,
        op.state.head_size,
        **strided(new_keys=space[op.keys], new_values=space[op.values]),
        **_arguments(space.holdings, op.changes),
        keys=keys,
        values=values,
        SLOTS=WINDOW_SLOT if op.state in space.holdings.cache.layout.windowed else SLOT,
        KV_HEADS=op.state.heads,
    )


def record_rotation(space: Workspace, op: Rotate, out: Value) -> None:
    _change_heads(space, op.x, HeadChanges(rotary=op.rotary), op.rotary.head_size, space[out])


def _change_heads(space: Workspace, x: Value, changes: HeadChanges, width: int, out: Tensor) -> None:
    count, arguments = x.width // width, _arguments(space.holdings, changes)
    space.program.add_by_rows(
        heads.change_heads, count, width, **strided(x=space[x], out=out), **arguments, HEADS=count
    )


def _arguments(holdings: Holdings, changes: HeadChanges) -> dict[str, Any]:
    norm, rotary = changes
    return {
        "norm": norm and holdings.gains(norm),
        "epsilon": norm.epsilon if norm else 0.0,
        "rotary": rotary and holdings.angles(rotary),
        "PAIRS": len(rotary.frequencies) if rotary else 0,
    }
