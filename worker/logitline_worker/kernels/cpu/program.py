"""Records the model's kernels as a list of tasks, so that a whole pass is one compiled call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from logitline_worker.kernels.cpu.attention import tile_rows
from logitline_worker.kernels.cpu.build import Kernel, Kernels
from logitline_worker.kernels.cpu.cache import CpuCache
from logitline_worker.kernels.cpu.memory import address
from logitline_worker.kernels.cpu.rows import Rows
from logitline_worker.kernels.cpu.team import TASK_FIELDS, Team
from logitline_worker.kernels.cpu.weights import Weights
from logitline_worker.kernels.interface import Attention, Norm, Span


@dataclass(frozen=True)
class CpuMatrix:
    weights: Weights
    bias: Tensor
    activation: int
    gated: bool


def _pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _strided(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.stride(0)


def _norm_fields(norm: Norm | None) -> tuple[int, int, int, float]:
    if norm is None:
        return 0, 0, 0, 0.0
    return _pointer(norm.weight), _pointer(norm.bias), len(norm.weight), norm.epsilon


class CpuProgram:
    def __init__(self, kernels: Kernels, team: Team, cache: CpuCache) -> None:
        self._kernels, self._team, self._cache = kernels, team, cache
        self._rows = Rows(tile_rows(cache.shape))
        self.tasks = np.empty((0, TASK_FIELDS), np.int64)
        self._referenced: list[object] = []  # tasks hold bare addresses

    def embed(self, table: CpuMatrix, out: Tensor) -> None:
        self._add(self._kernels.embed, "groups", 1, (table.weights.fields, False, *_strided(out)), table, out)

    def add_positions(self, table: CpuMatrix, out: Tensor) -> None:
        self._add(self._kernels.embed, "groups", 1, (table.weights.fields, True, *_strided(out)), table, out)

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self._add(
            self._kernels.norm, "groups", 1, (_norm_fields(norm), *_strided(x), *_strided(out)), x, norm, out
        )

    def matmul(self, x: Tensor, matrix: CpuMatrix, out: Tensor, *, add: bool = False) -> None:
        weights = matrix.weights
        finish = (_pointer(matrix.bias), matrix.activation, matrix.gated, add)
        fields = (weights.fields, weights.panels, *finish, *_strided(x), *_strided(out))
        self._add(self._kernels.matmul, "blocks", weights.panels, fields, x, matrix, out)

    def store_kv(self, qkv: Tensor, attention: Attention) -> None:
        self._add_attention(self._kernels.store_kv, "groups", attention, attention.key_norm, qkv, qkv)

    def attend(self, qkv: Tensor, attention: Attention, out: Tensor) -> None:
        self._add_attention(self._kernels.attend, "tiles", attention, attention.query_norm, qkv, out)

    def stash(self, residual: Tensor, qkv: Tensor) -> None:
        self._add_stash(residual, qkv, restore=False)

    def unstash(self, residual: Tensor, qkv: Tensor) -> None:
        self._add_stash(residual, qkv, restore=True)

    def run(self, spans: Sequence[Span]) -> None:
        self._rows.fill(spans)
        self._team.run(self.tasks)

    def _add_attention(
        self, kernel: Kernel, count: str, attention: Attention, norm: Norm | None, qkv: Tensor, out: Tensor
    ) -> None:
        shape, layer = self._cache.shape, self._cache.kv[0, attention.layer]
        heads = (shape.heads, shape.kv_heads, shape.head_size, attention.window, _pointer(attention.rotary))
        pages = (address(layer), self._cache.page_stride, layer.shape[-1])
        fields = (_norm_fields(norm), *heads, *pages, *_strided(qkv), *_strided(out))
        self._add(kernel, count, shape.kv_heads, fields, attention, qkv, out)

    def _add_stash(self, residual: Tensor, qkv: Tensor, restore: bool) -> None:
        stash, hidden = self._cache.stash, self._cache.shape.hidden_size
        for tensor, part in (residual, stash[..., :hidden]), (qkv, stash[..., hidden:]):
            pages = (address(part), self._cache.page_stride, stash.shape[-1])
            fields = (restore, *_strided(tensor), part.shape[-1], *pages)
            self._add(self._kernels.stash, "groups", 1, fields, tensor)

    def _add(
        self, kernel: Kernel, count: str, factor: int, fields: tuple[Any, ...], *referenced: object
    ) -> None:
        """`count` names the field of the rows that, times `factor`, gives the number of items."""
        job = np.array([fields], kernel.job)
        self._referenced += [job, *referenced]
        rows = self._rows
        task = [
            kernel.compiled.address,
            address(job),
            address(rows.record),
            rows.field_address(count),
            factor,
        ]
        self.tasks = np.vstack([self.tasks, task])
