"""Sampling and logprob selection in one kernel: a program a pick, which reads its logits in place.

The table goes to the device as one array of 32-bit words, and all results come back as another.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from logitline_worker.backends import picks as flat
from logitline_worker.backends.cuda.candidates import BLOCK, INF, Candidates, cut_at, peak, read
from logitline_worker.backends.cuda.device import upload
from logitline_worker.backends.cuda.launch import Launch
from logitline_worker.backends.cuda.report import logprob_bits, survey, write_named, write_top
from logitline_worker.backends.cuda.sample import draw, keep_likeliest
from logitline_worker.backends.picks import PickResults, PickTable

_WARPS = 16
_EDITS = tl.constexpr(32 * _WARPS)  # at a time: one a thread


def _word(name: str) -> Any:
    fields: Any = flat.PICK.fields
    return tl.constexpr(fields[name][1] // 4)


_PICK_WORDS = tl.constexpr(flat.PICK.itemsize // 4)
_ROW, _SOURCE, _TOKEN, _MODE, _MASK = map(_word, ("row", "source", "token", "mode", "mask"))
_TOP_START, _TOP_COUNT = _word("top_start"), _word("top_count")
_NAMED_START, _NAMED_COUNT = _word("named_start"), _word("named_count")
_EDIT_START, _EDIT_COUNT = _word("edit_start"), _word("edit_count")
_KEY_LOW, _KEY_HIGH, _SCALE = map(_word, ("key_low", "key_high", "inverse_temperature"))
_GREEDY, _TOP_K, _TOP_P, _MIN_P = map(_word, ("greedy", "top_k", "top_p", "min_p"))
_DRAW, _NO_MASK = tl.constexpr(flat.DRAW), tl.constexpr(flat.NO_MASK)
_SILENT, _RAW, _PROCESSED = map(tl.constexpr, (flat.SILENT, flat.RAW, flat.PROCESSED))
_OK, _NOT_FINITE, _ALL_MASKED = map(tl.constexpr, (flat.OK, flat.NOT_FINITE, flat.ALL_MASKED))


@triton.jit
def _load_as(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(words.to(tl.pointer_type(DTYPE)))


@triton.jit
def _edit(
    logits: tl.tensor, edits: tl.tensor, unedited: tl.tensor, count: tl.tensor, UNDO: tl.constexpr
) -> None:
    """The barriers keep these writes apart from what the program's other threads read."""
    tl.debug_barrier()
    for start in range(0, count, _EDITS):
        places = start + tl.arange(0, _EDITS)
        live = places < count
        targets = logits + tl.load(edits + places * 4, mask=live, other=0)
        if UNDO:
            x = tl.load(unedited + places, mask=live)
        else:
            x = tl.load(targets, mask=live)
            tl.store(unedited + places, x, mask=live)
            amounts = edits.to(tl.pointer_type(tl.float32)) + places * 4
            x += tl.load(amounts + 1, mask=live)
            repetition = tl.load(amounts + 2, mask=live)
            x = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition) - tl.load(amounts + 3, mask=live)
            tl.debug_barrier()
        tl.store(targets, x, mask=live)
    tl.debug_barrier()


@triton.jit
def _status(top: tl.tensor) -> tl.tensor:
    return tl.where(top == INF, _NOT_FINITE, tl.where(top == -INF, _ALL_MASKED, _OK))


# The offsets differ from call to call, so no value of theirs may get a kernel of its own.
@triton.jit(
    do_not_specialize=["edits_at", "masks_at", "named_at", "top_at", "named_logprobs_at", "unedited_at"]
)
def _select(
    logits: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    table: tl.tensor,
    edits_at: tl.tensor,
    masks_at: tl.tensor,
    named_at: tl.tensor,
    out: tl.tensor,
    top_at: tl.tensor,
    named_logprobs_at: tl.tensor,
    unedited_at: tl.tensor,
    LANE_IDS: tl.constexpr,
) -> None:
    pick, result = table + tl.program_id(0) * _PICK_WORDS, out + tl.program_id(0) * 4
    token, mode, mask = tl.load(pick + _TOKEN), tl.load(pick + _MODE), tl.load(pick + _MASK)
    scale, masked = _load_as(pick + _SCALE, tl.float32), mask != _NO_MASK
    raw = logits + tl.load(pick + _ROW).to(tl.int64) * stride
    source = logits + tl.load(pick + _SOURCE).to(tl.int64) * stride
    edit_start, edit_count = tl.load(pick + _EDIT_START), tl.load(pick + _EDIT_COUNT)
    edits = table + edits_at + edit_start * 4
    unedited = (out + unedited_at + edit_start).to(tl.pointer_type(tl.float32))

    _edit(source, edits, unedited, edit_count, False)
    cut, cut_id = tl.full((), -INF, tl.float32), size
    row = Candidates(source, size, table + masks_at + mask * ((size + 31) // 32), masked, cut, cut_id)
    top, likeliest = peak(row)
    if (token == _DRAW) & (_status(top) == _OK):
        greedy = tl.load(pick + _GREEDY)
        if (greedy == 0) | (mode == _PROCESSED):
            top_p, min_p = _load_as(pick + _TOP_P, tl.float64), _load_as(pick + _MIN_P, tl.float64)
            cut, cut_id = keep_likeliest(row, top, scale, tl.load(pick + _TOP_K), top_p, min_p)
        token = likeliest
        if greedy == 0:
            key_low, key_high = _load_as(pick + _KEY_LOW, tl.uint32), _load_as(pick + _KEY_HIGH, tl.uint32)
            token = draw(cut_at(row, cut, cut_id), top, scale, key_low, key_high)

    if (mode != _SILENT) & (mode != _PROCESSED) & (_status(top) == _OK):
        _edit(source, edits, unedited, edit_count, True)
        changed = masked | (edit_count > 0) | (tl.load(pick + _SOURCE) != tl.load(pick + _ROW))
        source, masked, cut, cut_id = raw, tl.full((), 0, tl.int1), row.cut, size
        if changed:
            top, likeliest = peak(Candidates(source, size, row.mask, masked, cut, cut_id))
    tl.store(result, _status(top))
    tl.store(result + 1, token)

    if (mode != _SILENT) & (_status(top) == _OK):
        shown = Candidates(source, size, row.mask, masked, cut, cut_id)
        chosen = read(shown, token)
        softmax, rank, highest, holders = survey(shown, top, tl.where(mode == _RAW, 1.0, scale), chosen)
        tl.store(result + 2, logprob_bits(chosen, softmax))
        tl.store(result + 3, rank)
        entries = out + top_at + tl.load(pick + _TOP_START) * 3
        write_top(shown, softmax, highest, holders, entries, tl.load(pick + _TOP_COUNT), LANE_IDS)
        named_start, named_count = tl.load(pick + _NAMED_START), tl.load(pick + _NAMED_COUNT)
        named = table + named_at + named_start
        write_named(shown, softmax, named, out + named_logprobs_at + named_start, named_count)


class Selected(NamedTuple):
    words: Tensor  # on the device: the results, then the top entries, then the named logprobs
    splits: list[int]


def select(logits: Tensor, table: PickTable) -> Selected:
    parts = [part.ravel().view(np.int32) for part in (table.picks, table.edits, table.masks, table.named_ids)]
    part_ends = np.cumsum([len(part) for part in parts]).tolist()
    sizes = (len(table.picks) * flat.RESULT.itemsize // 4, table.top_total * flat.TOP.itemsize // 4)
    ends = np.cumsum([*sizes, len(table.named_ids), len(table.edits)]).tolist()
    words = upload(np.concatenate(parts), logits.device)
    out = torch.zeros(ends[-1], dtype=torch.int32, device=logits.device)
    size = logits.shape[1]
    lane_ids = triton.next_power_of_2(triton.cdiv(size, BLOCK.value))
    Launch(
        _select,
        (len(table.picks),),
        logits=logits,
        stride=logits.stride(0),
        size=size,
        table=words,
        edits_at=part_ends[0],
        masks_at=part_ends[1],
        named_at=part_ends[2],
        out=out,
        top_at=ends[0],
        named_logprobs_at=ends[1],
        unedited_at=ends[2],
        LANE_IDS=lane_ids,
        num_warps=_WARPS,
    )()
    return Selected(out[: ends[2]], ends[:2])


def collect(selections: Sequence[Selected]) -> list[PickResults]:
    if not selections:
        return []
    words = torch.cat([selected.words for selected in selections]).cpu().numpy()
    found = []
    for selected in selections:
        results, top, named, words = np.split(words, [*selected.splits, len(selected.words)])
        found.append(PickResults(results.view(flat.RESULT), top.view(flat.TOP), named.view(np.float32)))
    return found
