"""Kernels for one input and one output per group. Their vectors run across the groups, channels-last."""

import math

import torch
from torch import Tensor

from cnnbench_layers.kernels.numba.copying import in_format
from cnnbench_layers.kernels.numba.depthwise.plans import plan
from cnnbench_layers.kernels.numba.depthwise.rows import convolve, correlate
from cnnbench_layers.kernels.numba.layer import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Layer, ceil_div
from cnnbench_layers.kernels.numba.results import Gradients, Needs, new_channels_last, weight_gradients
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import LAUNCH_CYCLES

KERNELS = (convolve, correlate)


def cycles(layer: Layer, batch: int, pass_kind: int, planar: bool, available: int) -> float:
    if not layer.in_channels == layer.out_channels == layer.spec.groups:
        return math.inf
    targets = math.prod(layer.in_size if pass_kind == INPUT_GRADIENT else layer.out_size)
    products = (ceil_div(layer.in_channels, LANES) + 0.5) * (0.9 * layer.products + 5 * targets)
    return batch * (products + (14 * planar - 1) * layer.elements / LANES) + 2 * planar * LAUNCH_CYCLES


def forward(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, layout: torch.memory_format) -> Tensor:
    y = new_channels_last((x.shape[0], layer.out_channels, *layer.out_size), layout)
    plan(layer, x.shape[0], FORWARD, torch.get_num_threads())(weight, bias, in_format(x, torch.channels_last), y)
    return in_format(y, layout)


def backward(
    layer: Layer, grad: Tensor, x: Tensor, weight: Tensor, needs: Needs, layout: torch.memory_format
) -> Gradients:
    grad_x = grad_weight = grad_bias = None
    grad, threads = in_format(grad, torch.channels_last), torch.get_num_threads()
    if needs[1] or needs[2]:
        launch = plan(layer, x.shape[0], WEIGHT_GRADIENT, threads)
        grad_weight, grad_bias = weight_gradients(launch, launch.items, weight, in_format(x, torch.channels_last), grad)
    if needs[0]:
        grad_x = new_channels_last(x.shape, layout)
        plan(layer, x.shape[0], INPUT_GRADIENT, threads)(weight, None, grad, grad_x)
        grad_x = in_format(grad_x, layout)
    return grad_x, grad_weight, grad_bias
