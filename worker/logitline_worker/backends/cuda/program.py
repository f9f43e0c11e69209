"""Records the model's kernels, so that a whole pass is one launch of a CUDA graph.

There is a graph for each power of two of rows. Its grids cover that many, and the kernels leave out
the rows that a run does not have.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from logitline_worker.backends.cuda import heads, rowwise
from logitline_worker.backends.cuda.attention import SPLITS, attend, attention_tile, merge
from logitline_worker.backends.cuda.cache import CudaCache
from logitline_worker.backends.cuda.device import Device, Work
from logitline_worker.backends.cuda.launch import Launch, by_rows
from logitline_worker.backends.cuda.matmul import CudaMatrix, Tile, matmul, tile_for
from logitline_worker.backends.cuda.rows import POSITION, TOKEN, Rows
from logitline_worker.backends.interface import Attention, Norm, Span


class CudaProgram:
    def __init__(self, device: Device, tiles: Sequence[Tile], cache: CudaCache, rows: int) -> None:
        self._device, self._matmul_tiles, self._cache = device, tiles, cache
        shape, dtype = cache.shape, cache.kv.dtype
        self._tile = attention_tile(shape, dtype)
        self._rows = Rows(rows, self._tile.rows, device.place)
        empty = partial(torch.empty, rows, shape.heads, device=device.place)
        self._queries = empty(shape.head_size, dtype=dtype)
        self._sums = empty(SPLITS.value, shape.head_size, dtype=torch.float32)
        self._scales = empty(SPLITS.value, 2, dtype=torch.float32)
        sizes = [1 << power for power in range((rows - 1).bit_length())] + [rows]
        self._launches: dict[int, list[Launch]] = {size: [] for size in sizes}
        self._graphs: dict[int, Work] = {}

    def embed(self, table: CudaMatrix, out: Tensor) -> None:
        self._by_rows(rowwise.embed, 1, out.shape[1], table.weight, *_strided(out), TOKEN, False)

    def add_positions(self, table: CudaMatrix, out: Tensor) -> None:
        self._by_rows(rowwise.embed, 1, out.shape[1], table.weight, *_strided(out), POSITION, True)

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        arguments = (*_strided(x), *_strided(out), norm.weight, norm.bias, norm.epsilon)
        self._by_rows(rowwise.normalize, 1, x.shape[1], *arguments)

    def matmul(self, x: Tensor, matrix: CudaMatrix, out: Tensor, *, add: bool = False) -> None:
        rows, tiles = self._rows.numbers, self._matmul_tiles
        self._add(lambda size: matmul(rows, size, tile_for(size, tiles), x, matrix, out, add))

    def store_kv(self, qkv: Tensor, attention: Attention) -> None:
        shape = self._cache.shape
        kv = qkv[:, shape.heads * shape.head_size :]
        source = (*_strided(kv), attention.rotary, *_head_norm(attention.key_norm))
        target = (*self._cache.kv[attention.layer], shape.kv_heads)
        self._by_rows(heads.store_kv, shape.kv_heads, shape.head_size, *source, *target)

    def attend(self, qkv: Tensor, attention: Attention, out: Tensor) -> None:
        shape, tile, parts = self._cache.shape, self._tile, (self._sums, self._scales)
        source = (*_strided(qkv), attention.rotary, *_head_norm(attention.query_norm))
        self._by_rows(
            heads.prepare_queries, shape.heads, shape.head_size, *source, self._queries, shape.heads
        )
        arguments = (
            *(self._rows.numbers, self._queries, *self._cache.kv[attention.layer], *parts, tile.scale),
            *(attention.window, shape.kv_heads, shape.heads // shape.kv_heads, shape.head_size),
            *(tile.queries, tile.keys, tile.columns),
        )
        items, most = shape.kv_heads * SPLITS.value, self._device.programs
        self._add(lambda size: Launch(attend, (min(size * items, most),), *arguments))
        self._by_rows(merge, shape.heads, shape.head_size, *parts, *_strided(out), shape.heads)

    def stash(self, residual: Tensor, qkv: Tensor) -> None:
        self._stash(residual, qkv, restore=False)

    def unstash(self, residual: Tensor, qkv: Tensor) -> None:
        self._stash(residual, qkv, restore=True)

    def run(self, spans: Sequence[Span]) -> None:
        if not self._graphs:
            # There are no rows yet, so whatever runs now changes nothing.
            self._graphs = {size: self._device.record(each) for size, each in self._launches.items()}
        count = self._rows.fill(spans)
        self._graphs[min(size for size in self._graphs if size >= count)]()

    def _stash(self, residual: Tensor, qkv: Tensor, restore: bool) -> None:
        for x, kept in (residual, self._cache.residuals), (qkv, self._cache.queries):
            self._by_rows(rowwise.stash, 1, kept.shape[-1], *_strided(x), kept, restore)

    def _by_rows(self, kernel: object, vectors: int, width: int, *arguments: object) -> None:
        """For a kernel over `vectors` vectors a row, each `width` long."""
        self._add(lambda size: by_rows(kernel, size * vectors, width, self._rows.numbers, *arguments))

    def _add(self, launch_for: Callable[[int], Launch]) -> None:
        for size, launches in self._launches.items():
            launches.append(launch_for(size))


def _strided(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor, tensor.stride(0)


def _head_norm(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (norm.weight, norm.epsilon) if norm else (None, 0.0)
