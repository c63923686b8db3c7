"""The tile shapes that tuning chooses from. This file imports no compiler.

The first of each list needs no timing to be a fair choice, and fits the shared memory of every card.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cnnbench_layers.kernels.triton import uses_tf32
from cnnbench_layers.kernels.triton.views import View, allows_vectors


class Tile(NamedTuple):
    """One program's share of a result. A matrix product takes `depth` terms at each step."""

    rows: int
    cols: int
    depth: int = 1
    warps: int = 4
    stages: int = 1
    precision: str = "ieee"  # of float32 products


Tiles = tuple[Tile, ...]


class TileLists(NamedTuple):
    tuned: Tiles  # their depths are in bytes: 128 is one swizzled line of shared memory
    modest: Tile  # for strict float32 and for operands that allow no vector loads, which both need registers


STRIP_ROWS = 128  # the same in every tile, so that the work does not depend on tuning
RUN = 64  # pixel pairs that lie side by side for the weight gradient; a multiple of every depth

# `wgmma` needs 64 rows and 4 warps.
PRODUCT = TileLists(
    (Tile(128, 128, 128, 8, 3), Tile(256, 128, 64, 8, 5), Tile(64, 64, 128, 4, 4)), Tile(64, 64, 16, 8, 2)
)
STRIP = TileLists((Tile(STRIP_ROWS, 64, 128, 8, 3), Tile(STRIP_ROWS, 128, 128, 8, 3)), Tile(STRIP_ROWS, 32, 16, 8, 2))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def product_tiles(lists: TileLists, source: Tensor, channels: int, cols: int, *, tall: bool = True) -> Tiles:
    """For a result of `cols` columns, whose terms are read from `source` in groups of `channels`.

    The tallest tile leaves few registers for storing the result. `tall` says that they suffice.
    """
    vectors = allows_vectors(source, channels)
    return _fitted(lists, cols, source.dtype, uses_tf32(source.dtype), vectors, tall)


@functools.cache
def _fitted(lists: TileLists, cols: int, dtype: torch.dtype, tf32: bool, vectors: bool, tall: bool) -> Tiles:
    tiles = [lists.modest]
    if vectors and (tf32 or dtype != torch.float32):
        tallest = 256 if tall else 128
        tiles = [tile._replace(depth=tile.depth // dtype.itemsize) for tile in lists.tuned if tile.rows <= tallest]
    widest, precision = max(16, power_of_two_above(cols)), "tf32" if tf32 else "ieee"
    narrowed = (tile._replace(cols=min(tile.cols, widest), precision=precision) for tile in tiles)
    return tuple(dict.fromkeys(narrowed))


def splitting_tile(channels: int) -> Tile:
    return Tile(RUN, min(64, power_of_two_above(max(2, channels))), warps=8)


def streaming_tile(view: View, channels: int, *, reducing: bool = False) -> Tile:
    """Pixels by channels for a kernel that memory bounds, laid along the tensor's innermost axis."""
    elements = 4096 if reducing else 1024  # a kernel that reduces writes a part for each tile
    cols = min(power_of_two_above(channels), 64 if view.channel_step <= 1 else 4)
    return Tile(min(elements // cols, 256 if reducing else 128), cols, warps=8 if reducing else 4)
