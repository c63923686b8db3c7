"""Launchers of the comb kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cnnbench_layers.geometry import ConvSpec
from cnnbench_layers.kernels.triton import comb_dense, comb_dense_gradients, comb_depthwise
from cnnbench_layers.kernels.triton.launch import Launch
from cnnbench_layers.kernels.triton.parts import add_up, new_parts
from cnnbench_layers.kernels.triton.tiles import (
    PRODUCT,
    RUN,
    Tile,
    ceil_div,
    product_tiles,
    splitting_tile,
    streaming_tile,
)
from cnnbench_layers.kernels.triton.views import (
    View,
    allows_vectors,
    channels_innermost,
    dense_filters,
    view_of,
)
from cnnbench_layers.layout import new_gradients, new_output, result_format


class Taps(NamedTuple):
    """How far apart the taps are that read one input pixel, and whether their outputs alternate in parity."""

    row_step: int
    col_step: int
    rows_alternate: bool
    cols_alternate: bool

    @classmethod
    def of(cls, spec: ConvSpec) -> "Taps":
        rows, cols = spec.rows, spec.cols
        down, across = math.gcd(rows.stride, rows.dilation), math.gcd(cols.stride, cols.dilation)
        alternate = rows.dilation // down % 2 == 1, cols.dilation // across % 2 == 1
        return cls(rows.stride // down, cols.stride // across, *alternate)


class Gradients(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, spec: ConvSpec) -> Tensor:
    y = new_output(x, weight, spec.rows, spec.cols)
    if y.numel() > 0:
        run = _depthwise_forward if weight.shape[1] == 1 else _dense_forward
        run(x, weight, None if bias is None else bias.contiguous(), y, spec)
    return y


def backward(grad: Tensor, x: Tensor, weight: Tensor, spec: ConvSpec, needs: Sequence[bool]) -> Gradients:
    results = Gradients(*new_gradients(x, weight, needs))
    # Strides are compiled in, and the output's layout is the one that `auto` has verified.
    grad = grad.contiguous(memory_format=result_format(x, weight))
    if grad.numel() == 0:
        return Gradients(*(None if result is None else result.zero_() for result in results))
    run = _depthwise_backward if weight.shape[1] == 1 else _dense_backward
    run(grad, x, weight, spec, results)
    return results


def _pairs(y: Tensor) -> int:
    return y.shape[0] * ceil_div(y.shape[2] * y.shape[3], 2)


def _parities(spec: ConvSpec) -> int:
    return 2 if spec.interleave else 1


def _half(weight: Tensor, spec: ConvSpec) -> int:
    return ceil_div(weight.shape[0] // spec.groups, _parities(spec))


def _programs(tile: Tile, rows: int, cols: int) -> int:
    return ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols)


def _dense_forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, spec: ConvSpec) -> None:
    x, weight, half = channels_innermost(x), dense_filters(weight), _half(weight, spec)
    tall = y.element_size() == 2 and allows_vectors(y, len(weight) // spec.groups)
    Launch(
        comb_dense.comb_forward,
        lambda tile: _programs(tile, _pairs(y), half) * _parities(spec) * spec.groups,
        (x, weight, bias, y),
        (len(x),),
        (view_of(x), view_of(weight), view_of(y), spec, half),
    ).run(product_tiles(PRODUCT, x, weight.shape[1], half, tall=tall))


def _dense_backward(grad: Tensor, x: Tensor, weight: Tensor, spec: ConvSpec, results: Gradients) -> None:
    batch, channels, height, width = grad.shape
    half, runs = _half(weight, spec), ceil_div(_pairs(grad), RUN)
    packed = uniform_sums = by_pair = None
    if results.x is not None:
        packed = grad.new_empty(batch, height, width, spec.groups * half).permute(0, 3, 1, 2)
        uniform_sums = grad.new_empty((batch, height, width, spec.groups), dtype=torch.float32)
    if results.weight is not None:
        by_pair = grad.new_empty(runs, _parities(spec), spec.groups * half, RUN).transpose(1, 2)
    bias_parts = new_parts(runs, results.bias)
    Launch(
        comb_dense_gradients.comb_split_gradient,
        lambda _: runs * spec.groups * 2,
        (grad, packed, uniform_sums, by_pair, bias_parts),
        (batch,),
        (*(None if t is None else view_of(t) for t in (grad, packed, by_pair)), spec, half),
    ).run((splitting_tile(channels // spec.groups),))
    add_up(bias_parts, results.bias)
    if results.x is not None and packed is not None:
        _dense_input_gradient(packed, uniform_sums, weight, results.x, spec)
    if results.weight is not None and by_pair is not None:
        _dense_weight_gradient(by_pair, view_of(grad), channels_innermost(x), results.weight, spec)


def _transposed_filters(weight: Tensor, spec: ConvSpec) -> Tensor:
    """(input channel, HALF, tap, even or odd output channel), with HALF contiguous, as TF32 `wgmma` needs."""
    filters = weight.unflatten(0, (spec.groups, -1))
    if filters.shape[1] % _parities(spec):
        filters = F.pad(filters, (0, 0, 0, 0, 0, 0, 0, 1))
    filters = filters.unflatten(1, (-1, _parities(spec))).permute(0, 3, 4, 5, 2, 1).contiguous()
    return filters.flatten(2, 3).flatten(0, 1).permute(0, 3, 1, 2)


def _dense_input_gradient(
    packed: Tensor, uniform_sums: Tensor | None, weight: Tensor, grad_x: Tensor, spec: ConvSpec
) -> None:
    batch, _, height, width = grad_x.shape
    down, across = 2 * spec.rows.stride, 2 * spec.cols.stride
    lattices = min(down, height) * min(across, width)
    points = batch * ceil_div(height, down) * ceil_div(width, across)
    filters, outputs, inputs = _transposed_filters(weight, spec), len(weight) // spec.groups, weight.shape[1]
    Launch(
        comb_dense_gradients.comb_input_gradient,
        lambda tile: _programs(tile, points, inputs) * lattices * spec.groups,
        (packed, uniform_sums, filters, grad_x),
        (batch,),
        (view_of(packed), view_of(filters), view_of(grad_x), spec, outputs, Taps.of(spec)),
    ).run(product_tiles(PRODUCT, packed, filters.shape[1], inputs, tall=allows_vectors(grad_x, inputs)))


def _dense_weight_gradient(by_pair: Tensor, y: View, x: Tensor, grad_weight: Tensor, spec: ConvSpec) -> None:
    terms, half = math.prod(grad_weight.shape[1:]), _half(grad_weight, spec)
    tiles = product_tiles(PRODUCT, x, grad_weight.shape[1], half)
    products = _parities(spec) * spec.groups
    # The result has too few tiles to fill a card, so the pixels are shared out: two programs a processor.
    processors = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 8
    wanted = max(1, 2 * processors // (_programs(tiles[0], terms, half) * products))
    share = ceil_div(len(by_pair), wanted)
    count = ceil_div(len(by_pair), share)
    parts = new_parts(count, grad_weight)
    Launch(
        comb_dense_gradients.comb_weight_gradient,
        lambda tile: _programs(tile, terms, half) * products * count,
        (x, by_pair, parts),
        (len(x), share),
        (view_of(x), view_of(grad_weight), y, view_of(by_pair), spec),
    ).run(tiles)
    add_up(parts, grad_weight)


def _depthwise_forward(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, spec: ConvSpec) -> None:
    Launch(
        comb_depthwise.comb_depthwise_forward,
        lambda tile: _programs(tile, _pairs(y), len(weight)),
        (x, weight, bias, y),
        (len(x),),
        (view_of(x), view_of(weight), view_of(y), spec),
    ).run((streaming_tile(view_of(y), len(weight)),))


def _depthwise_backward(grad: Tensor, x: Tensor, weight: Tensor, spec: ConvSpec, results: Gradients) -> None:
    batch, channels, height, width = x.shape
    if results.x is not None:
        lattices = min(spec.rows.stride, height) * min(spec.cols.stride, width)
        pairs = batch * ceil_div(height, spec.rows.stride) * ceil_div(width, 2 * spec.cols.stride)
        Launch(
            comb_depthwise.comb_depthwise_input_gradient,
            lambda tile: _programs(tile, pairs, channels) * lattices,
            (grad, weight, results.x),
            (batch,),
            (view_of(grad), view_of(weight), view_of(results.x), spec, Taps.of(spec)),
        ).run((streaming_tile(view_of(results.x), channels),))
    if results.weight is not None or results.bias is not None:
        tile = streaming_tile(view_of(x), len(weight), reducing=True)
        count = ceil_div(_pairs(grad), tile.rows)
        weight_parts, bias_parts = new_parts(count, results.weight), new_parts(count, results.bias)
        Launch(
            comb_depthwise.comb_depthwise_weight_gradient,
            lambda tile: _programs(tile, _pairs(grad), len(weight)),
            (x, grad, weight_parts, bias_parts),
            (batch,),
            (view_of(x), view_of(grad), spec),
        ).run((tile,))
        add_up(weight_parts, results.weight)
        add_up(bias_parts, results.bias)
