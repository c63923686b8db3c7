"""Comb convolution on stock operators: masked, or with the masked half skipped.

The outputs of one row parity and one column parity form a convolution of twice the stride, over the
channels that are convolved there. Four such quarters make the layer.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cnnbench_layers import reference, stock
from cnnbench_layers.geometry import Axis, ConvSpec
from cnnbench_layers.layout import result_format

EVERY = slice(None)


def masked(x: Tensor, weight: Tensor, bias: Tensor | None, spec: ConvSpec) -> Tensor:
    geometry = stock.reference_geometry(spec.rows, spec.cols)
    operands = *stock.safe_operands(x, weight, *spec.axes), bias
    y = reference.comb_conv2d(*operands, *geometry, spec.groups, spec.interleave, spec.phase, spec.divisor)
    return y.contiguous(memory_format=result_format(x, weight))


def quartered(x: Tensor, weight: Tensor, bias: Tensor | None, spec: ConvSpec) -> Tensor:
    height, width = spec.rows.output(x.shape[2]), spec.cols.output(x.shape[3])
    per_group = weight.shape[0] // spec.groups
    uniform = _uniform_mapping(x, spec, height, width).unsqueeze(2).expand(-1, -1, per_group, -1, -1)
    y = uniform.flatten(1, 2).clone(memory_format=result_format(x, weight))
    for parity in (0, 1):
        for groups, channels in _convolved_channels(spec, per_group, parity):
            kernels = weight.unflatten(0, (spec.groups, per_group))[groups, channels]
            if kernels.numel() == 0:
                continue
            source = x if groups == EVERY else x.unflatten(1, (spec.groups, -1))[:, groups].flatten(1, 2)
            part_weight = kernels.flatten(0, 1).clone(memory_format=result_format(x, weight))
            part_bias = None
            if bias is not None:
                part_bias = bias.unflatten(0, (spec.groups, per_group))[groups, channels].flatten().contiguous()
            for row in range(min(2, height)):
                col = (parity + spec.phase + row) % 2
                if col >= width:
                    continue
                rows, cols = _every_other(spec.rows, row), _every_other(spec.cols, col)
                quarter = stock.conv2d(source, part_weight, part_bias, rows, cols, kernels.shape[0])
                target = y.unflatten(1, (spec.groups, per_group))
                target[:, groups, channels, row::2, col::2] = quarter.unflatten(1, kernels.shape[:2])
    return y


def _convolved_channels(spec: ConvSpec, per_group: int, parity: int) -> list[tuple[slice, slice]]:
    """(groups, channels within each) that are convolved at pixels of this parity."""
    if not spec.interleave:
        return [] if parity else [(EVERY, EVERY)]
    if per_group % 2 == 0 or spec.groups == 1:
        return [(EVERY, slice(parity, None, 2))]
    # With an odd count per group, every second group starts on an odd channel.
    return [(slice(first, None, 2), slice((parity + first) % 2, None, 2)) for first in (0, 1)]


def _every_other(axis: Axis, first: int) -> Axis:
    return Axis(axis.kernel, 2 * axis.stride, axis.before - first * axis.stride, axis.after, axis.dilation)


def _uniform_mapping(x: Tensor, spec: ConvSpec, height: int, width: int) -> Tensor:
    """One value per group and output pixel."""
    sums = x
    if spec.groups != x.shape[1]:
        wide = torch.promote_types(x.dtype, torch.float32)  # a float16 sum can overflow before the division
        sums = x.unflatten(1, (spec.groups, x.shape[1] // spec.groups)).sum(2, dtype=wide)
    rows, cols = spec.rows, spec.cols
    padded = F.pad(sums, (cols.before, cols.after, rows.before, rows.after))
    top, left = rows.centre_tap * rows.dilation, cols.centre_tap * cols.dilation
    centres = padded[:, :, top :: rows.stride, left :: cols.stride][:, :, :height, :width]
    return (centres / spec.divisor).to(x.dtype)
