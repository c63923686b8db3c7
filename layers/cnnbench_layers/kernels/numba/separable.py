"""Runs a separable layer's two passes, in one kernel where that pays. The map between them is channels-last."""

import functools
from typing import Any

import torch
from torch import Tensor

from cnnbench_layers.geometry import ConvSpec, separable_passes, unflatten_axes
from cnnbench_layers.kernels.numba import comb, wide
from cnnbench_layers.kernels.numba.copying import in_format
from cnnbench_layers.kernels.numba.layer import FORWARD, Layer
from cnnbench_layers.kernels.numba.results import new_image
from cnnbench_layers.kernels.numba.threads import LAUNCH_CYCLES, Launch
from cnnbench_layers.kernels.numba.wide.strips import strips_plan
from cnnbench_layers.layout import result_format

BETWEEN = torch.channels_last


@functools.lru_cache(512)
def _layers(axes: tuple[int, ...], order: str, x_shape: torch.Size, weight_shape: torch.Size) -> tuple[Layer, Layer]:
    first_axes, second_axes = separable_passes(*unflatten_axes(axes), order)
    (_, inputs, *size), (channels, depth, _, _) = x_shape, weight_shape
    first = Layer(ConvSpec(*first_axes, inputs // depth), inputs, channels, *size)
    return first, Layer(ConvSpec(*second_axes, channels), channels, channels, *first.out_size)


@functools.lru_cache(512)
def _fused(
    first: Layer, second: Layer, order: str, batch: int, planar: bool, planar_weight: bool, threads: int
) -> Launch | None:
    apart = sum(
        min(family.cycles(layer, batch, FORWARD, planar, threads) for family in comb.FAMILIES)
        for layer in (first, second)
    )
    if wide.cycles(first, batch, FORWARD, planar, threads) > apart + 3 * LAUNCH_CYCLES:  # with its map and checks
        return None
    return strips_plan(first, second, int(order == "vh"), batch, planar_weight, threads)


def forward(x: Tensor, parameters: Any, axes: list[int], order: str, keep: bool) -> tuple[Tensor, Tensor]:
    """The output and, if `keep`, the map between the passes."""
    weight, bias, second_weight, second_bias = parameters
    (first, second), batch = _layers(tuple(axes), order, x.shape, weight.shape), x.shape[0]
    layout, weight = result_format(x, weight), comb.dense_weight(weight)
    planar, threads = layout == torch.contiguous_format, torch.get_num_threads()
    launch = _fused(first, second, order, batch, planar, weight.is_contiguous(), threads) if batch else None
    if launch is None:
        between = comb.forward(x, weight, bias, first.spec, BETWEEN)
        y = comb.forward(between, second_weight, second_bias, second.spec, layout)
        return y, between if keep else x.new_empty(0)
    y = new_image((batch, second.out_channels, *second.out_size))
    between = new_image((batch, first.out_channels, *first.out_size)) if keep else x.new_empty(0)
    small = (None if tensor is None else tensor.contiguous() for tensor in (bias, second_weight, second_bias))
    launch(in_format(x, torch.channels_last), y, between if keep else None, weight, *small)
    return in_format(y, layout), between


def backward(
    grad: Tensor, x: Tensor, between: Tensor, weights: Any, axes: list[int], order: str, needs: list[bool]
) -> tuple[Tensor | None, ...]:
    """Of the input, and of each pass's weight and bias."""
    first, second = _layers(tuple(axes), order, x.shape, weights[0].shape)
    grad_between, *last = comb.backward(grad, between, weights[1], second.spec, (any(needs[:3]), *needs[3:]), BETWEEN)
    if grad_between is None:
        return None, None, None, *last
    return *comb.backward(grad_between, x, weights[0], first.spec, needs[:3]), *last
