"""Time matmul tiles on a GPU, to tune the table in backends/cuda/tiles.py.

python -m benchmarks.gpu.tiles [--rows N]... [--dtype TYPE] [--device cuda:N]

For each of Qwen3-8B's matrices and each number of rows, it names the table's tile and the fastest of those
that give the standard tile's bits.
"""

from itertools import product

import torch
import typer

from benchmarks.gpu.random_model import INTERPRETED, SIZES
from benchmarks.gpu.timing import race
from logitline_protocol.options import exit_on_setup_error
from logitline_worker.backends.cuda.backend import CudaBackend
from logitline_worker.backends.cuda.matmul import CudaMatrix, matmul
from logitline_worker.backends.cuda.tiles import Tile, tile_for
from logitline_worker.progress import report

ROWS = (1, 16, 32, 64, 128, 256, 1024)
_SHARED_BYTES = 96 << 10
_ROUND_BYTES = 1 if INTERPRETED else 1 << 28  # of weights, so that none is still in the L2 cache at its turn


def candidates(count, itemsize):
    """Each is as deep as three or four stages of it fit the shared memory."""
    for rows, columns, stages in product((16, 32, 64, 128), (32, 64, 128), (3, 4)):
        depth = 1 << (_SHARED_BYTES // (stages * (rows + columns) * itemsize)).bit_length() - 1
        if min(count // 4, 64) <= rows <= max(count, 16):
            yield Tile(rows, columns, depth, 8 if rows * columns > 8192 else 4, stages)


def time_tiles(backend, count, columns, inputs, repeats):
    """Seconds for one product, by each tile that gives the right bits."""
    place, dtype, standard = backend.device.place, backend.dtype, backend.tiles[-1].tile
    copies = -(-_ROUND_BYTES // (columns * inputs * dtype.itemsize))
    weights = torch.randn(copies, columns, inputs, dtype=dtype, device=place)
    x, rows = torch.randn(count, inputs, dtype=dtype, device=place), torch.tensor([count], device=place)
    tiles = [*(rule.tile for rule in backend.tiles), *candidates(count, dtype.itemsize)]
    outs = {tile: torch.zeros(count, columns, device=place) for tile in tiles}
    rounds = [
        backend.device.record([matmul(rows, count, tile, x, CudaMatrix(each), out) for each in weights])
        for tile, out in outs.items()
    ]
    times = zip(outs, race(backend, *rounds, repeats=repeats), strict=True)
    return {tile: seconds / copies for tile, seconds in times if outs[tile].equal(outs[standard])}


def main(rows: list[int] = ROWS, dtype: str = "bfloat16", device: str = "cuda", repeats: int = 9):
    with exit_on_setup_error():
        backend = CudaBackend(device, dtype, report)
    hidden, wide = SIZES.hidden_size, SIZES.intermediate_size
    queries, keys = SIZES.num_attention_heads * SIZES.head_size, SIZES.kv_heads * SIZES.head_size
    matrices = (queries + 2 * keys, hidden), (hidden, queries), (2 * wide, hidden), (hidden, wide)
    for count, (columns, inputs) in product(rows, matrices):
        times = time_tiles(backend, count, columns, inputs, repeats)
        listed, best = tile_for(count, columns, backend.tiles), min(times, key=times.get)
        table = f"{times[listed] * 1e6:7.1f} us" if listed in times else "OTHER BITS"
        print(
            f"{count:4} x {inputs:5} x {columns:5}: table {table} {tuple(listed)}, "
            f"fastest {times[best] * 1e6:7.1f} us {tuple(best)}"
        )


if __name__ == "__main__":
    typer.run(main)
