"""Runs a separable layer's two passes, in one kernel where that pays. The map between them is channels-last."""

import functools
from typing import Any

import torch
from torch import Tensor

from cnnbench_layers.geometry import ConvSpec, separable_passes, unflatten_axes
from cnnbench_layers.kernels.numba import convolution, thin, wide
from cnnbench_layers.kernels.numba.copying import in_format
from cnnbench_layers.kernels.numba.layer import FORWARD, Layer
from cnnbench_layers.kernels.numba.results import new_channels_last, new_floats
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import LAUNCH_CYCLES
from cnnbench_layers.kernels.numba.wide.strips import LONGEST_SPAN, strips_plan
from cnnbench_layers.layout import result_format

BETWEEN = torch.channels_last


@functools.lru_cache(512)
def _layers(axes: tuple[int, ...], order: str, x_shape: torch.Size, weight_shape: torch.Size) -> tuple[Layer, Layer]:
    first_axes, second_axes = separable_passes(*unflatten_axes(axes), order)
    (_, inputs, *size), (channels, depth, _, _) = x_shape, weight_shape
    first = Layer(ConvSpec(*first_axes, inputs // depth), inputs, channels, *size)
    return first, Layer(ConvSpec(*second_axes, channels), channels, channels, *first.out_size)


@functools.lru_cache(512)
def family_for(first: Layer, second: Layer, along: int, batch: int, planar: bool, keep: bool, threads: int) -> Any:
    """The family that runs both passes in one kernel, or None if they are faster apart."""
    setting = batch, FORWARD, planar, threads
    apart = sum(min(family.cycles(layer, *setting) for family in convolution.FAMILIES) for layer in (first, second))
    second_pass = batch * second.products * second.out_channels / LANES
    cycles: dict[Any, float] = {None: apart + 3 * LAUNCH_CYCLES}  # with the map, and its checks
    if strips_plan(first, second, along, batch, True, threads):
        cycles[wide] = wide.cycles(first, *setting) + second_pass
    if not keep and second.spec.axes[along].span <= LONGEST_SPAN:
        cycles[thin] = thin.cycles(first, *setting) + (2 if planar else 4) * second_pass
    return min(cycles, key=cycles.__getitem__)


def forward(x: Tensor, parameters: Any, axes: list[int], order: str, keep: bool) -> tuple[Tensor, Tensor]:
    """The output and, if `keep`, the map between the passes."""
    weight, *others = parameters
    (first, second), batch, along = _layers(tuple(axes), order, x.shape, weight.shape), x.shape[0], int(order == "vh")
    layout, threads = result_format(x, weight), torch.get_num_threads()
    family = batch and family_for(first, second, along, batch, layout == torch.contiguous_format, keep, threads)
    parameters = (
        convolution.dense_weight(weight),
        *(None if tensor is None else tensor.contiguous() for tensor in others),
    )
    if family is thin:
        return thin.separable_forward(first, second, along, x, parameters, layout), new_floats((0,))
    if family is wide:
        y = new_channels_last((batch, second.out_channels, *second.out_size), layout)
        between = new_floats((batch, first.out_channels, *first.out_size), BETWEEN) if keep else new_floats((0,))
        launch = strips_plan(first, second, along, batch, parameters[0].is_contiguous(), threads)
        assert launch is not None
        launch(in_format(x, torch.channels_last), y, between if keep else None, *parameters)
        return in_format(y, layout), between
    between = convolution.forward(x, parameters[0], parameters[1], first.spec, BETWEEN)
    y = convolution.forward(between, parameters[2], parameters[3], second.spec, layout)
    return y, between if keep else new_floats((0,))


def backward(
    grad: Tensor, x: Tensor, between: Tensor, weights: Any, axes: list[int], order: str, needs: list[bool]
) -> tuple[Tensor | None, ...]:
    """Of the input, and of each pass's weight and bias."""
    first, second = _layers(tuple(axes), order, x.shape, weights[0].shape)
    grad_between, *last = convolution.backward(
        grad, between, weights[1], second.spec, (any(needs[:3]), *needs[3:]), BETWEEN
    )
    if grad_between is None:
        return None, None, None, *last
    return *convolution.backward(grad_between, x, weights[0], first.spec, needs[:3]), *last
