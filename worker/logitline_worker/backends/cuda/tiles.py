"""Which tile a step's products and attention use. These tables may be tuned freely.

The STANDARD tiles may not: they define the bits. Other tiles compile to other instructions, and NVIDIA does
not specify how each one rounds, so an entry is used only if it gives those bits in a trial at start-up.
A tile must fit the 99 KiB of shared memory that the smallest supported GPUs have.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class Rule(NamedTuple):
    most_rows: int
    least_columns: int  # of the matrix, or of all the experts that the rows may reach
    tile: Tile


# R x C tiles of M rows read M / C + ceil(M / R) bytes from the L2 cache for each byte of weights. So they are
# as wide as still gives most multiprocessors one. The first rule that fits is taken.
_WIDE = 96 * 128
TENSOR_CORE_RULES = (
    Rule(16, 0, Tile(16, 32, 256, 4, 4)),
    Rule(64, _WIDE, Tile(64, 128, 64, 4, 4)),
    Rule(64, 0, Tile(64, 32, 128, 4, 4)),
    Rule(128, _WIDE, Tile(128, 128, 64, 8, 3)),
    Rule(128, 0, Tile(64, 64, 128, 4, 3)),
)
FLOAT32_RULES = (Rule(32, 0, Tile(16, 32, 32, 4, 3)),)
_STANDARD_TENSOR_CORE, _STANDARD_FLOAT32 = Tile(128, 128, 64, 8, 3), Tile(64, 64, 16, 4, 3)


def matmul_rules(dtype: torch.dtype) -> list[Rule]:
    """The last has the standard tile, and fits everything."""
    if dtype == torch.float32:
        return [*FLOAT32_RULES, Rule(sys.maxsize, 0, _STANDARD_FLOAT32)]
    return [*TENSOR_CORE_RULES, Rule(sys.maxsize, 0, _STANDARD_TENSOR_CORE)]


def tile_for(rows: int, columns: int, rules: Sequence[Rule]) -> Tile:
    return next(rule.tile for rule in rules if rows <= rule.most_rows and columns >= rule.least_columns)


class AttentionTile(NamedTuple):
    queries: int  # the heads that share a key head, of as many consecutive rows as fit
    warps: int
    stages: int


class AttentionTiles(NamedTuple):
    short: AttentionTile
    long: AttentionTile  # in a step of more than LONG_STEP rows, for the spans that outgrow the short one


# A second launch is not worth its while in a step that may hold nothing but generated tokens.
LONG_STEP = 256
# For 16-bit types, by the largest size of a head. Other sizes, and float32, have the standard tile.
ATTENTION_TILES = {
    128: AttentionTiles(AttentionTile(64, 4, 3), AttentionTile(128, 8, 3)),
    256: AttentionTiles(AttentionTile(32, 4, 3), AttentionTile(32, 4, 3)),
}


def attention_keys(dtype: torch.dtype, head_size: int) -> int:
    """Positions in a block. The softmax is rescaled after each, so this is in no table."""
    return 16 if dtype == torch.float32 else 64 if head_size <= 128 else 32


def standard_attention(dtype: torch.dtype, head_size: int) -> AttentionTile:
    if head_size > 256:  # a larger one would outgrow the registers and the shared memory
        return AttentionTile(16, 8, 1)
    return AttentionTile(attention_keys(dtype, head_size), 4, 3)


def attention_tiles(dtype: torch.dtype, head_size: int) -> AttentionTiles:
    listed = (tiles for most, tiles in ATTENTION_TILES.items() if head_size <= most and dtype.itemsize == 2)
    standard = standard_attention(dtype, head_size)
    return next(listed, AttentionTiles(standard, standard))
