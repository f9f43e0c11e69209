"""An adapter on the device: its factors in the compute type, and a table of their addresses by site."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from logitline_worker.graph.adapters import Delta, Site

RANK_STEP = tl.constexpr(16)  # the least depth of a dot
# A site's record: its ranks in steps, and where down [rank, inputs], up [outputs, rank] and the scales are.
STEPS, DOWN, UP, SCALES, SITE_RECORD = map(tl.constexpr, range(5))


class CudaAdapter:
    def __init__(
        self,
        sites: Sequence[Site],
        deltas: Sequence[Sequence[Delta]],
        dtype: torch.dtype,
        place: torch.device,
    ) -> None:
        ranks = torch.tensor([sum(len(delta.down) for delta in own) for own in deltas])
        ranks += -ranks % RANK_STEP.value
        sizes = (ranks[:, None] * torch.tensor([(site.inputs, site.outputs) for site in sites])).flatten()
        factors, scales = torch.zeros(int(sizes.sum()), dtype=dtype), torch.zeros(int(ranks.sum()))
        parts = iter(factors.split_with_sizes(sizes.tolist()))
        for site, own, own_scales in zip(sites, deltas, scales.split_with_sizes(ranks.tolist()), strict=True):
            down, up = next(parts).view(-1, site.inputs), next(parts).view(site.outputs, len(own_scales))
            _join(own, down, up, own_scales)
            if site.gated:  # as matmul's columns are: each gate beside its up projection
                up[:] = torch.stack(up.chunk(2), 1).flatten(0, 1)

        self._factors, self._scales = factors.to(place), scales.to(place)
        columns = (
            ranks // RANK_STEP.value,
            _addresses(self._factors, sizes).view(-1, 2),
            _addresses(self._scales, ranks),
        )
        self._table = torch.column_stack(columns).to(place)
        self.address, self.ranks = self._table.data_ptr(), int(ranks.max())


def _join(deltas: Sequence[Delta], down: Tensor, up: Tensor, scales: Tensor) -> None:
    """The ranks of a site's layers lie side by side. An output has zeros for those of other layers."""
    first = 0
    for delta in deltas:
        own = slice(first, first := first + len(delta.down))
        down[own], scales[own] = delta.down, delta.scale
        up[delta.start : delta.start + len(delta.up), own] = delta.up


def _addresses(block: Tensor, sizes: Tensor) -> Tensor:
    return block.data_ptr() + (sizes.cumsum(0) - sizes) * block.element_size()
