"""Kernels whose vectors run across a group's channels. They work channels-last, and convert other layouts."""

import math

import torch
from torch import Tensor

from cnnbench_layers.kernels.numba.copying import in_format
from cnnbench_layers.kernels.numba.layer import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Layer, ceil_div
from cnnbench_layers.kernels.numba.results import Gradients, Needs, new_channels_last, weight_gradients
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import LAUNCH_CYCLES
from cnnbench_layers.kernels.numba.wide.cells import empty_halves, exchange, merge, split
from cnnbench_layers.kernels.numba.wide.convolve import CELLS, FULL_INPUT, FULL_OUTPUT, convolve
from cnnbench_layers.kernels.numba.wide.correlate import correlate
from cnnbench_layers.kernels.numba.wide.lattices import slots
from cnnbench_layers.kernels.numba.wide.plans import convolution_plan, correlation_plan, fold_for
from cnnbench_layers.kernels.numba.wide.strips import separable

KERNELS = (convolve, correlate, exchange, separable)


def cycles(layer: Layer, batch: int, pass_kind: int, planar: bool, available: int) -> float:
    backward, groups, outputs = pass_kind == INPUT_GRADIENT, layer.spec.groups, math.prod(layer.out_size)
    depth, columns = (slots(layer), layer.in_per_group) if backward else (layer.in_per_group, slots(layer))
    vectors, correlates = ceil_div(columns, LANES), pass_kind == WEIGHT_GRADIENT
    fold, splits = (
        1 if correlates else fold_for(depth, columns),
        layer.spec.is_comb and (planar or pass_kind != FORWARD),
    )
    steps = depth / fold * layer.parities / layer.period
    step_cycles = max(0.52 * (fold * (vectors - 1) + 1), 0.8 if correlates else 0.62)
    products = groups * layer.products * (steps * step_cycles + vectors / 4 + 0.5)
    # Every lattice ends in a short tile, which waits for its few sums.
    lattice_taps = math.prod(sum(len(run.links) for run in walk.runs()) for walk in layer.walks(backward))
    waits = 3 * groups * lattice_taps * steps
    results = 5 * groups * (math.prod(layer.in_size) if backward else outputs)
    moves = (1 + 16 * planar) * layer.elements / LANES + 11 * splits * outputs * (layer.out_channels / LANES + groups)
    return batch * (products + results + moves) + waits + LAUNCH_CYCLES * (2 * planar + splits)


def forward(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, layout: torch.memory_format) -> Tensor:
    if layout == torch.contiguous_format and layer.spec.is_comb:
        return merge(*forward_halves(layer, x, weight, bias), layer, layout)
    y = new_channels_last((x.shape[0], layer.out_channels, *layer.out_size), layout)
    launch = convolution_plan(layer, x.shape[0], FULL_OUTPUT, weight.is_contiguous(), torch.get_num_threads())
    launch(in_format(x, torch.channels_last), y, None, weight, bias)
    return in_format(y, layout)


def forward_halves(layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Comb's output before it is merged: convolved cells and uniform values."""
    cells, uniform = empty_halves(x.shape[0], layer)
    launch = convolution_plan(layer, x.shape[0], CELLS, weight.is_contiguous(), torch.get_num_threads())
    launch(in_format(x, torch.channels_last), cells, uniform, weight, bias)
    return cells, uniform


def backward(
    layer: Layer, grad: Tensor, x: Tensor, weight: Tensor, needs: Needs, layout: torch.memory_format
) -> Gradients:
    cells, uniform = split(grad, layer) if layer.spec.is_comb else (in_format(grad, torch.channels_last), None)
    return backward_halves(layer, cells, uniform, x, weight, needs, layout)


def backward_halves(
    layer: Layer,
    cells: Tensor,
    uniform: Tensor | None,
    x: Tensor,
    weight: Tensor,
    needs: Needs,
    layout: torch.memory_format,
) -> Gradients:
    grad_x = grad_weight = grad_bias = None
    setting = weight.is_contiguous(), torch.get_num_threads()
    if needs[1] or needs[2]:
        plan = correlation_plan(layer, x.shape[0], *setting)
        grad_weight, grad_bias = weight_gradients(*plan, weight, in_format(x, torch.channels_last), cells)
    if needs[0]:
        grad_x = new_channels_last(x.shape, layout)
        convolution_plan(layer, x.shape[0], FULL_INPUT, *setting)(cells, grad_x, uniform, weight, None)
        grad_x = in_format(grad_x, layout)
    return grad_x, grad_weight, grad_bias
