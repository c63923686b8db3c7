"""Sums over the batch. Programs write float32 parts, which are added in a fixed order: no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cnnbench_layers.kernels.triton.indexing import accumulator, block, channel_offset, loop_bound, peel, pixel_offset
from cnnbench_layers.kernels.triton.launch import Launch
from cnnbench_layers.kernels.triton.tiles import Tile, ceil_div
from cnnbench_layers.kernels.triton.views import view_of

FEW_PARTS, MANY_PARTS = Tile(4, 512), Tile(128, 16)


@triton.jit(do_not_specialize=["count"])
def sum_parts(
    parts: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    W: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    element = block(tl.program_id(0).to(tl.int64 if W.wide else tl.int32), TILE.cols)
    total = accumulator(TILE.rows, TILE.cols)
    for step in range(loop_bound(tl.cdiv(count, TILE.rows))):
        part = block(step, TILE.rows).to(tl.int64)
        mask = (part < count)[:, None] & (element < SIZE)[None, :]
        total += tl.load(parts + part[:, None] * SIZE + element[None, :], mask, 0.0)
    rest, channel = peel(element, W.channels)
    rest, col = peel(rest, W.width)
    output, row = peel(rest, W.height)
    offsets = pixel_offset(output, row, col, W) + channel_offset(channel, W)
    tl.store(result + offsets, tl.sum(total, 0).to(result.dtype.element_ty), element < SIZE)


def new_parts(count: int, result: Tensor | None) -> Tensor | None:
    """Room for the parts of a weight or bias gradient, if that is wanted. Each part is channels-last."""
    return None if result is None else result.new_empty((count, result.numel()), dtype=torch.float32)


def add_up(parts: Tensor | None, result: Tensor | None) -> None:
    if parts is None or result is None:
        return
    count, size = parts.shape
    view = view_of(result if result.dim() == 4 else result.view(-1, 1, 1, 1))
    launch = Launch(sum_parts, lambda tile: ceil_div(size, tile.cols), (parts, result), (count,), (size, view))
    launch.run((FEW_PARTS if count <= 32 else MANY_PARTS,))
