"""A matrix's launches for each size of step: any adapters' deltas, and then the product."""

from functools import partial

from torch import Tensor

from logitline_worker.backends.cuda.deltas import record_deltas
from logitline_worker.backends.cuda.launch import Launch
from logitline_worker.backends.cuda.matmul import Copies, CudaMatrix, matmul
from logitline_worker.backends.cuda.tiles import tile_for
from logitline_worker.backends.cuda.workspace import Workspace


def record_product(
    space: Workspace,
    site: int,
    x: Tensor,
    matrix: CudaMatrix,
    out: Tensor,
    onto: Tensor | None = None,
    copies: Copies | None = None,
) -> None:
    """`site` is that of the matrix or of its first expert, and negative if no adapter can change it."""
    columns, rules = matrix.weight.shape[-2], space.holdings.matmul_rules

    def launch(size: int, deltas: Tensor | None = None) -> Launch:
        tile = tile_for(size, columns, rules)
        if copies:
            count, experts = size * copies.chosen, len(matrix.weight)
            # A busy expert gets about twice its share.
            tile = tile_for(min(2 * count // experts, size), min(count, experts) * columns, rules)
        return matmul(space.rows, size, tile, x, matrix, out, onto, deltas, copies)

    if site < 0:
        space.program.add(launch)
        return
    # Loading deltas takes registers, which a step without adapters should not have to give up.
    space.program.add(launch, adapted=False)
    space.program.add(partial(launch, deltas=record_deltas(space, site, x, columns, copies)), adapted=True)
