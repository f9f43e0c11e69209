"""What is asked of one row of logits, and the answer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from logitline_protocol.lines import ErrorCode, Mode, Params, Scores

# Between these, z = (x - max) * inverse is never NaN.
_COLDEST, _HOTTEST = 1e-30, 1e30


class SlotError(Exception):
    """Ends one slot with ERR and disturbs no other."""

    def __init__(self, code: ErrorCode, text: str) -> None:
        super().__init__(text)
        self.code, self.text = code, text


class Report(Struct, frozen=True):
    """Which logprobs to give."""

    mode: Mode
    top: int
    named_ids: tuple[int, ...]


class DenseBias:
    """A bias on many ids, which all rows of a request share. It gives the bits that edits would."""

    def __init__(self, values: NDArray[np.float32]) -> None:
        self._values = values
        self._on_device: Tensor | None = None

    def add(self, logits: Tensor, out: Tensor) -> None:
        if logits.is_cpu:
            # Not with torch, whose threads would compete with the kernels'.
            with np.errstate(over="ignore", invalid="ignore"):
                np.add(logits.numpy(), self._values, out=out.numpy())
            return
        if self._on_device is None:
            self._on_device = torch.from_numpy(self._values).to(logits.device)
        torch.add(logits, self._on_device, out=out)


class Draw(Struct, gc=False):
    params: Params
    key: int  # 64 bits that decide the noise
    edits: NDArray[Any] | None = None  # EDIT
    mask: NDArray[np.int32] | None = None
    processor: Callable[[Tensor], Tensor] | None = None
    bias: DenseBias | None = None  # added after the processor, and before the edits


class Pick(Struct, gc=False):
    choice: int | Draw  # the token to report on, or how to find one
    report: Report | None
    temperature: float = 1.0


class Picked(Struct, gc=False):
    token: int
    scores: Scores | None
    top_ranks: list[int]


Outcome = Picked | SlotError


def inverse_temperature(temperature: float) -> float:
    """Greedy counts as 1 for logprobs."""
    return 1 / min(max(temperature, _COLDEST), _HOTTEST) if temperature else 1.0
