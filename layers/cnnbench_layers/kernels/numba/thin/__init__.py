"""Kernels for groups with too few channels to fill a vector. Each lane takes another patch of the images instead.

All lanes then do the same work, whatever the stride or the pattern of convolved outputs, and either layout is read
and written in place.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cnnbench_layers.kernels.numba.layer import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Layer
from cnnbench_layers.kernels.numba.results import Gradients, Needs, new_floats, weight_gradients
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.thin.bundles import convolve, correlate
from cnnbench_layers.kernels.numba.thin.patches import best_patches
from cnnbench_layers.kernels.numba.thin.plans import plan, separable_plan
from cnnbench_layers.kernels.numba.threads import Launch, threads_for

KERNELS = (convolve, correlate)


def cycles(layer: Layer, batch: int, pass_kind: int, planar: bool, available: int) -> float:
    if min(layer.in_per_group, layer.out_per_group) > 3 * LANES:
        return math.inf
    return best_patches(layer, batch, pass_kind, (planar, planar), threads_for(layer.work(batch), available)).cycles


def _dense(image: Tensor) -> Tensor:
    return image if image.is_contiguous(memory_format=torch.channels_last) else image.contiguous()


def _plan(layer: Layer, pass_kind: int, source: Tensor, target: Tensor, weight: Tensor) -> tuple[Launch, int]:
    planar = source.is_contiguous(), target.is_contiguous()
    return plan(layer, source.shape[0], pass_kind, planar, weight.is_contiguous(), torch.get_num_threads())


def forward(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, layout: torch.memory_format) -> Tensor:
    x, y = _dense(x), new_floats((x.shape[0], layer.out_channels, *layer.out_size), layout)
    _plan(layer, FORWARD, x, y, weight)[0](weight, bias, x, y, None, None)
    return y


def separable_forward(
    first: Layer, second: Layer, along: int, x: Tensor, parameters: Sequence[Any], layout: torch.memory_format
) -> Tensor:
    x, y = _dense(x), new_floats((x.shape[0], second.out_channels, *second.out_size), layout)
    setting = (x.is_contiguous(), y.is_contiguous()), parameters[0].is_contiguous(), torch.get_num_threads()
    separable_plan(first, second, along, x.shape[0], *setting)(*parameters[:2], x, y, *parameters[2:])
    return y


def backward(
    layer: Layer, grad: Tensor, x: Tensor, weight: Tensor, needs: Needs, layout: torch.memory_format
) -> Gradients:
    grad, grad_x, grad_weight, grad_bias = _dense(grad), None, None, None
    if needs[1] or needs[2]:
        x = _dense(x)
        grad_weight, grad_bias = weight_gradients(
            *_plan(layer, WEIGHT_GRADIENT, x, grad, weight), weight, x, grad, None, None
        )
    if needs[0]:
        grad_x = new_floats(x.shape, layout)
        _plan(layer, INPUT_GRADIENT, grad, grad_x, weight)[0](weight, None, grad, grad_x, None, None)
    return grad_x, grad_weight, grad_bias
