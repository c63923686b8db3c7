"""Runs a convolution, comb or ordinary, on the family of kernels that suits each pass."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from cnnbench_layers.geometry import ConvSpec
from cnnbench_layers.kernels.numba import depthwise, thin, wide
from cnnbench_layers.kernels.numba.copying import relayout
from cnnbench_layers.kernels.numba.layer import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, Layer
from cnnbench_layers.kernels.numba.results import Gradients, Needs, add_parts, new_floats
from cnnbench_layers.kernels.numba.wide.cells import empty_halves, merge, split
from cnnbench_layers.layout import new_gradients, result_format

__all__ = ["Layer", "backward", "backward_halves", "forward", "forward_halves", "merge", "split"]
FAMILIES = (wide, depthwise, thin)


@functools.lru_cache(1024)
def family_for(layer: Layer, batch: int, pass_kind: int, layout: torch.memory_format, threads: int) -> ModuleType:
    """By estimate and never by timing, so that a seeded run repeats bit for bit.

    The families' `cycles` leave out what they all share. Their constants were tuned on AVX-512.
    """
    planar = layout == torch.contiguous_format
    return min(FAMILIES, key=lambda family: family.cycles(layer, batch, pass_kind, planar, threads))


def layer_of(x: Tensor, weight: Tensor, spec: ConvSpec) -> Layer:
    _, channels, height, width = x.shape
    return Layer(spec, channels, weight.shape[0], height, width)


def dense_weight(weight: Tensor) -> Tensor:
    return weight if weight.is_contiguous() else weight.contiguous(memory_format=result_format(weight, weight))


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, spec: ConvSpec, layout: torch.memory_format | None = None
) -> Tensor:
    layer, batch, layout = layer_of(x, weight, spec), x.shape[0], layout or result_format(x, weight)
    if batch == 0:
        return new_floats((0, layer.out_channels, *layer.out_size), layout)
    family = family_for(layer, batch, FORWARD, layout, torch.get_num_threads())
    return family.forward(layer, x, dense_weight(weight), None if bias is None else bias.contiguous(), layout)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, spec: ConvSpec, needs: Needs, layout: torch.memory_format | None = None
) -> Gradients:
    layer, batch, layout = layer_of(x, weight, spec), x.shape[0], layout or result_format(x, weight)
    if batch == 0:
        return _no_gradients(x, weight)
    weight, threads = dense_weight(weight), torch.get_num_threads()
    for_input = family_for(layer, batch, INPUT_GRADIENT, layout, threads)
    for_weight = family_for(layer, batch, WEIGHT_GRADIENT, layout, threads)
    if for_input is for_weight or not needs[0]:
        return for_weight.backward(layer, grad, x, weight, needs, layout)
    grad_x, grad_weight, grad_bias = for_input.backward(layer, grad, x, weight, (True, False, False), layout)
    if needs[1] or needs[2]:
        _, grad_weight, grad_bias = for_weight.backward(layer, grad, x, weight, (False, True, True), layout)
    return grad_x, grad_weight, grad_bias


def _no_gradients(x: Tensor, weight: Tensor) -> Gradients:
    grad_x, grad_weight, grad_bias = (t if t is None else t.zero_() for t in new_gradients(x, weight, [True] * 3))
    return grad_x, grad_weight, grad_bias


def forward_halves(x: Tensor, weight: Tensor, bias: Tensor | None, spec: ConvSpec) -> tuple[Tensor, Tensor]:
    layer = layer_of(x, weight, spec)
    if x.shape[0] == 0:
        return empty_halves(0, layer)
    return wide.forward_halves(layer, x, dense_weight(weight), None if bias is None else bias.contiguous())


def backward_halves(
    cells: Tensor, uniform: Tensor, x: Tensor, weight: Tensor, spec: ConvSpec, needs: Needs
) -> Gradients:
    if x.shape[0] == 0:
        return _no_gradients(x, weight)
    operands = cells.contiguous(), uniform.contiguous(), x, dense_weight(weight)
    return wide.backward_halves(layer_of(x, weight, spec), *operands, needs, result_format(x, weight))


def load_kernels() -> None:
    """Compile or load them all now, and run none."""
    for kernel in (relayout, add_parts, *(kernel for family in FAMILIES for kernel in family.KERNELS)):
        kernel.load()
