"""Kernels for one input and one output per group. Their vectors run across the groups, channels-last."""

import math

import torch
from torch import Tensor

from cnnbench_layers.kernels.numba.copying import in_format
from cnnbench_layers.kernels.numba.depthwise.blocks import depthwise
from cnnbench_layers.kernels.numba.depthwise.plans import folds, plan
from cnnbench_layers.kernels.numba.layer import FORWARD, Layer, ceil_div
from cnnbench_layers.kernels.numba.results import Gradients, Needs, new_channels_last, weight_gradients
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import LAUNCH_CYCLES

KERNELS = (depthwise,)


def cycles(layer: Layer, batch: int, pass_kind: int, planar: bool, available: int) -> float:
    if not layer.in_channels == layer.out_channels == layer.spec.groups:
        return math.inf
    vectors = ceil_div(layer.in_channels, LANES)
    blocks = 0.5 if folds(layer, batch) else ceil_div(vectors, 2)
    products = (blocks if layer.spec.is_comb else vectors) * layer.products
    work = products + blocks * (5 * math.prod(layer.in_size) + 12 * math.prod(layer.out_size))
    work *= 1 if pass_kind == FORWARD else 0.8  # the gradients share a visit
    return batch * (work + (14 * planar - 1) * layer.elements / LANES) + 2 * planar * LAUNCH_CYCLES


def forward(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, layout: torch.memory_format) -> Tensor:
    y = new_channels_last((x.shape[0], layer.out_channels, *layer.out_size), layout)
    launch, _ = plan(layer, x.shape[0], False, False, torch.get_num_threads())
    launch(None, None, weight, bias, in_format(x, torch.channels_last), y)
    return in_format(y, layout)


def backward(
    layer: Layer, grad: Tensor, x: Tensor, weight: Tensor, needs: Needs, layout: torch.memory_format
) -> Gradients:
    grad_weight = grad_bias = None
    correlates, grad_x = needs[1] or needs[2], new_channels_last(x.shape, layout) if needs[0] else None
    launch, parts = plan(layer, x.shape[0], True, correlates, torch.get_num_threads())
    operands = weight, None, in_format(grad, torch.channels_last), grad_x
    if correlates:
        grad_weight, grad_bias = weight_gradients(launch, parts, weight, *operands, in_format(x, torch.channels_last))
    else:
        launch(None, None, *operands)
    return None if grad_x is None else in_format(grad_x, layout), grad_weight, grad_bias
