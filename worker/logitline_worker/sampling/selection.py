"""Answer a batch of picks with one call of the back end's fused kernel."""

import struct
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from logitline_protocol.lines import Params, Scores
from logitline_protocol.shared import derived
from logitline_worker.backends import picks as flat
from logitline_worker.backends.interface import Backend
from logitline_worker.sampling.pick import Draw, Outcome, Pick, Picked, SlotError, inverse_temperature

_MODES = {"raw": flat.RAW, "scaled": flat.SCALED, "processed": flat.PROCESSED}
_FAULTS = {
    flat.NOT_FINITE: "the logits hold NaN or infinity",
    flat.ALL_MASKED: "every token is masked: allowed ids, min_tokens and the other rules leave none",
}
# A flat.PICK ends in keys of BGEN, which go to the kernel as they are.
_FIELDS: Any = flat.PICK.fields
_KEYS = [name for name in _FIELDS if _FIELDS[name][1] > _FIELDS["greedy"][1]]
_keys_of = attrgetter(*_KEYS)
_NO_DRAW = Draw(Params(), 0)
_NO_EDITS, _NO_MASKS, _NO_IDS = np.empty(0, flat.EDIT), np.empty((0, 0), np.int32), np.empty(0, np.int32)


def _pick_format() -> str:
    """With the key's halves as one number."""
    form, codes = "<11iQfi", {"int32": "i", "float32": "f", "float64": "d"}
    for kind, offset in map(_FIELDS.get, _KEYS):
        form += f"{offset - struct.calcsize(form)}x{codes[kind.name]}"
    return f"{form}{flat.PICK.itemsize - struct.calcsize(form)}x"


_pack_pick = struct.Struct(_pick_format()).pack  # numpy is several times slower to make one from a tuple


def select(backend: Backend, logits: Tensor, picks: Sequence[Pick]) -> list[Outcome]:
    """Pick i reads row i. Processors and dense biases write to the rows that follow the last pick's."""
    return select_batches(backend, [(logits, picks)])


def select_batches(backend: Backend, batches: Iterable[tuple[Tensor, Sequence[Pick]]]) -> list[Outcome]:
    """Each batch is selected before the next is drawn from `batches`, so all may use the same buffer."""
    asked, selections = [], []
    for logits, picks in batches:
        sources, failures = _prepare_sources(logits, picks)
        asked.append((picks, failures))
        selections.append(backend.select(logits, build_table(picks, sources)))
    outcomes: list[Outcome] = []
    for (picks, failures), found in zip(asked, backend.collect(selections), strict=True):
        own = _read_results(picks, found)
        for row, failure in failures.items():
            own[row] = failure
        outcomes += own
    return outcomes


def _prepare_sources(logits: Tensor, picks: Sequence[Pick]) -> tuple[list[int], dict[int, SlotError]]:
    sources, failures = list(range(len(picks))), {}
    for row, pick in enumerate(picks):
        if type(draw := pick.choice) is not Draw or not (draw.processor or draw.bias):
            continue
        spare = len(picks) + row
        if draw.processor:
            try:
                logits[spare] = draw.processor(logits[row])
                sources[row] = spare
            except SlotError as failure:
                failures[row] = failure
        if draw.bias:
            draw.bias.add(logits[sources[row]], out=logits[spare])
            sources[row] = spare
    return sources, failures


def build_table(picks: Sequence[Pick], sources: Sequence[int]) -> flat.PickTable:
    records: list[bytes] = []
    edits: list[NDArray[Any]] = []
    masks: list[NDArray[np.int32]] = []
    named_ids: list[NDArray[np.int32]] = []
    top_total = edit_total = named_total = 0
    temperature = inverse = 1.0
    for row, pick in enumerate(picks):
        token, draw, report = flat.DRAW, pick.choice, pick.report
        if not isinstance(draw, Draw):
            token, draw = draw, _NO_DRAW
        if pick.temperature != temperature:
            temperature, inverse = pick.temperature, inverse_temperature(pick.temperature)
        mode, top, named, edit_count, mask, params = flat.SILENT, 0, 0, 0, flat.NO_MASK, draw.params
        if report is not None:
            mode, top, named = _MODES[report.mode], report.top, len(report.named_ids)
            if named:
                named_ids.append(derived(report.named_ids, np.array, np.int32))
        if draw.edits is not None:
            edit_count = len(draw.edits)
            edits.append(draw.edits)
        if draw.mask is not None:
            mask = len(masks)
            masks.append(draw.mask)
        record = _pack_pick(
            row, sources[row], token, mode, top_total, top, named_total, named, edit_total, edit_count, mask,
            draw.key, inverse, temperature == 0, *_keys_of(params),
        )  # fmt: skip
        records.append(record)
        top_total += top
        edit_total += edit_count
        named_total += named
    return flat.PickTable(
        np.frombuffer(bytearray().join(records), flat.PICK),
        np.concatenate(edits) if edits else _NO_EDITS,
        np.stack(masks) if masks else _NO_MASKS,
        np.concatenate(named_ids) if named_ids else _NO_IDS,
        top_total,
    )


def _read_results(picks: Sequence[Pick], found: flat.PickResults) -> list[Outcome]:
    top_ids, top_logprobs, top_ranks = (found.top[field].tolist() for field in ("id", "logprob", "rank"))
    named_logprobs = found.named_logprobs.tolist()
    outcomes: list[Outcome] = []
    top_end = named_end = 0
    for pick, (status, token, logprob, rank) in zip(picks, found.results.tolist(), strict=True):
        report = pick.report
        if report is not None:
            top_start, top_end = top_end, top_end + report.top
            named_start, named_end = named_end, named_end + len(report.named_ids)
        if status != flat.OK:
            outcomes.append(SlotError("numeric", _FAULTS[status]))
        elif report is None:
            outcomes.append(Picked(token, None, []))
        else:
            filled = top_ids.index(-1, top_start) if report.top and top_ids[top_end - 1] < 0 else top_end
            top, named = slice(top_start, filled), named_logprobs[named_start:named_end]
            named_ids: list[int] = derived(report.named_ids, list) if named else []
            scores = Scores(logprob, rank, top_ids[top], top_logprobs[top], named_ids, named)
            outcomes.append(Picked(token, scores, top_ranks[top]))
    return outcomes
