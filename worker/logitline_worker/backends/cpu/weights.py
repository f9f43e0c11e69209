"""How a weight matrix is stored, and read back without loss.

A matrix is cut into panels of 32 outputs, each stored input by input, so a panel is one sequential
read. float32 and float16 stay as they are. bfloat16 is packed into 12 bits, because a decode step
takes as long as reading the weights does, and nearly all exponents in a panel lie in a window of 16:

    code      s....eeeemmmmmmm    sign, exponent less the panel's base, mantissa
    word      output i in the low half, output i + 16 in the high half
    unit      4 inputs in 3 vectors of words; the fourth input's codes fill the others' spare bits

A unit with a weight outside the window is an escape, and is read from a side table of plain words.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from logitline_worker.backends.cpu.host import CONVERTS_HALVES
from logitline_worker.backends.cpu.kernel import job_type
from logitline_worker.backends.cpu.memory import CACHE_LINE, Arena
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    Vec,
    floats,
    from_bits,
    inline,
    int32s,
    int64,
    load,
    load_halves,
    prefetch,
    routine,
    store,
)
from logitline_worker.backends.cpu.tile import PANEL
from logitline_worker.graph.weight import Weight

UNIT = 4
UNIT_BYTES = 3 * CACHE_LINE
PACKED, HALF, SINGLE = 12, 16, 32  # bits a weight
_WINDOW = 16
_BOTH = 0x10001  # a 16-bit constant for both halves of a word
_ESCAPE_WORDS = UNIT * LANES

WEIGHTS = job_type("bits inputs data bases first_escapes escape_units escapes")
NO_ESCAPES = dict.fromkeys(("bases", "first_escapes", "escape_units", "escapes"))  # in the other formats


@dataclass(frozen=True)
class Panels:
    count: int
    fields: dict[str, Any]  # of a WEIGHTS record


def stored_bytes(weight: Weight) -> int:
    """An estimate, which counts on packing."""
    is_widened = weight.is_quantized and weight.bits > 4.25  # all but MXFP4
    return int(
        weight.size * (PACKED + 0.5 if weight.is_bfloat16 else SINGLE if is_widened else weight.bits) / 8
    )


def store_weights(weight: torch.Tensor, arena: Arena, pack: Any) -> Panels:
    """`pack` is `pack_panels`, compiled."""
    if padding := -len(weight) % PANEL:
        weight = torch.cat([weight, weight[-1:].expand(padding, -1)])
    panels, inputs = len(weight) // PANEL, weight.shape[1]
    if weight.dtype != torch.bfloat16:
        half = weight.dtype == torch.float16 and CONVERTS_HALVES
        data = arena.allocate((panels, inputs, PANEL), np.float16 if half else np.float32)
        torch.from_numpy(data).copy_(weight.reshape(panels, PANEL, inputs).transpose(1, 2))
        return Panels(
            panels, {"bits": HALF if half else SINGLE, "inputs": inputs, "data": data, **NO_ESCAPES}
        )

    units = inputs // UNIT
    source = weight.contiguous().view(torch.uint16).numpy().reshape(panels, 2, LANES, units, UNIT)
    data = arena.allocate((panels, units, 3, LANES, 2), np.uint16)
    bases, escaped = np.empty(panels, np.int32), np.zeros((panels, units), np.bool_)
    pack(source, data, bases, escaped)
    panel_of, unit_of = np.nonzero(escaped)
    escapes = arena.allocate((len(panel_of), UNIT, LANES, 2), np.uint16)
    escapes[:] = source[panel_of, :, :, unit_of].transpose(0, 3, 2, 1)
    first_escapes = np.searchsorted(panel_of, np.arange(panels)).astype(np.int32)
    escape_units = np.append(panel_of * units + unit_of, -1).astype(np.int32)
    arrays = {
        "bases": bases,
        "first_escapes": first_escapes,
        "escape_units": escape_units,
        "escapes": escapes,
    }
    return Panels(panels, {"bits": PACKED, "inputs": inputs, "data": data, **arrays})


PACK_SIGNATURE = "void(uint16[:,:,:,:,::1], uint16[:,:,:,:,::1], int32[::1], boolean[:,::1])"


def pack_panels(source: Any, data: Any, bases: Any, escaped: Any) -> None:
    """source[panel, half, lane, unit, input] to data[panel, unit, vector, lane, half]."""
    for panel in range(len(source)):
        counts = np.zeros(256, np.int64)
        for weight in source[panel].ravel():
            counts[weight >> 7 & 0xFF] += 1
        lowest, covered, most = 0, 0, 0
        for exponent in range(256):
            covered += counts[exponent] - (counts[exponent - _WINDOW] if exponent >= _WINDOW else 0)
            if covered > most:
                lowest, most = max(exponent - _WINDOW + 1, 0), covered
        base = lowest << 7
        bases[panel] = base * _BOTH
        for unit in range(source.shape[3]):
            outside = 0
            for lane in range(LANES):
                for half in range(2):
                    weight = int64(source[panel, half, lane, unit, 3])
                    last = (weight & 0x7FFF) - base
                    outside |= last
                    last = last & 0x7FF | weight >> 4 & 0x800
                    for vector in range(3):
                        weight = int64(source[panel, half, lane, unit, vector])
                        code = (weight & 0x7FFF) - base
                        outside |= code
                        spare = last >> 4 * vector & 0xF
                        data[panel, unit, vector, lane, half] = weight & 0x8000 | spare << 11 | code & 0x7FF
            escaped[panel, unit] = outside >> 11 != 0


@inline
def panel_address(weights: Record, panel: int, start: int) -> int:
    place: int = weights.data + (panel * weights.inputs + start) * weights.bits * (PANEL // 8)
    return place


@inline
def first_escape(weights: Record, panel: int) -> Any:
    return int64(int32s(weights.first_escapes)[panel] if weights.bits == PACKED else 0)


@inline
def unpack_unit(weights: Record, unit: int, base: int, escape: int) -> tuple[Vec, Vec, Vec, Vec, int]:
    """The plain words of a unit's four inputs, and the number of the next escape."""
    if unit == int32s(weights.escape_units)[escape]:
        words = int32s(weights.escapes) + escape * _ESCAPE_WORDS
        for line in range(UNIT):
            prefetch(weights.escapes + ((escape + 1) * UNIT + line) * CACHE_LINE)
        return load(words), load(words + LANES), load(words + 2 * LANES), load(words + 3 * LANES), escape + 1
    words = int32s(weights.data + unit * UNIT_BYTES)
    a, b, c = load(words), load(words + LANES), load(words + 2 * LANES)
    d = a >> 11 & 0xF * _BOTH | b >> 7 & 0xF0 * _BOTH | c >> 3 & 0x700 * _BOTH | c << 1 & 0x8000 * _BOTH
    own = 0x87FF * _BOTH
    return (a & own) + base, (b & own) + base, (c & own) + base, d + base, escape


@inline
def low_outputs(words: Vec) -> Vec:
    return from_bits(words << 16)


@inline
def high_outputs(words: Vec) -> Vec:
    return from_bits(words & 0xFFFF0000)


@routine
def unpack(weights: Record, panel: int, start: int, count: int, escape: int, out: Pointer, ahead: int) -> int:
    """Write inputs start to start + count of a packed panel as plain words [count, 16].

    For each unit, one cache line is prefetched from `ahead` on. Returns the `escape` to pass on for the
    inputs that follow.
    """
    base = int32s(weights.bases)[panel]
    first = (panel * weights.inputs + start) // UNIT
    for unit in range(count // UNIT):
        a, b, c, d, escape = unpack_unit(weights, first + unit, base, escape)
        prefetch(ahead + unit * CACHE_LINE)
        target = out + unit * UNIT * LANES
        store(target, a)
        store(target + LANES, b)
        store(target + 2 * LANES, c)
        store(target + 3 * LANES, d)
    return escape


@inline
def _store_floats(out: Pointer, words: Vec) -> None:
    store(out, low_outputs(words))
    store(out + LANES, high_outputs(words))


@routine
def widen(
    weights: Record, panel: int, start: int, count: int, escape: int, out: Pointer
) -> tuple[Pointer, int]:
    """Where those inputs of any panel lie as float32 [count, 32], in place or at `out`; and the `escape`."""
    place = panel_address(weights, panel, start)
    if weights.bits == PACKED:
        base = int32s(weights.bases)[panel]
        first = (panel * weights.inputs + start) // UNIT
        for unit in range(count // UNIT):
            a, b, c, d, escape = unpack_unit(weights, first + unit, base, escape)
            target = out + unit * UNIT * PANEL
            _store_floats(target, a)
            _store_floats(target + PANEL, b)
            _store_floats(target + 2 * PANEL, c)
            _store_floats(target + 3 * PANEL, d)
    elif CONVERTS_HALVES and weights.bits == HALF:
        for index in range(0, count * PANEL, LANES):
            store(out + index, load_halves(place + 2 * index))
    else:
        return floats(place), escape
    return out, escape
