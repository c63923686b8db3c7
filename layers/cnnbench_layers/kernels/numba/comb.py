"""Launches the comb kernels on tensors. They work channels-last; other layouts are converted on the way."""

import torch
from torch import Tensor

from cnnbench_layers.geometry import CombSpec
from cnnbench_layers.kernels.numba.cells import empty_halves, exchange, merge, split
from cnnbench_layers.kernels.numba.convolve import CELLS, FULL_OUTPUT, INPUT_GRADIENT, convolve
from cnnbench_layers.kernels.numba.copying import in_format, relayout
from cnnbench_layers.kernels.numba.correlate import correlate
from cnnbench_layers.kernels.numba.lattices import Layer
from cnnbench_layers.kernels.numba.plans import convolution_plan, correlation_plan
from cnnbench_layers.kernels.numba.threads import threads_for
from cnnbench_layers.layout import result_format

Needs = tuple[bool, bool, bool]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def layer_of(x: Tensor, weight: Tensor, spec: CombSpec) -> Layer:
    return Layer(spec, x.shape[1], weight.shape[0], x.shape[2], x.shape[3])


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, spec: CombSpec) -> Tensor:
    layer = layer_of(x, weight, spec)
    if result_format(x, weight) == torch.contiguous_format:
        return merge(*forward_halves(x, weight, bias, spec), layer, torch.contiguous_format)
    y = _empty_image(x, (x.shape[0], layer.out_channels, *layer.out_size))
    _convolve(FULL_OUTPUT, layer, x.shape[0], in_format(x, torch.channels_last), y, None, weight, bias)
    return y


def forward_halves(x: Tensor, weight: Tensor, bias: Tensor | None, spec: CombSpec) -> tuple[Tensor, Tensor]:
    """The output before it is merged: convolved cells and uniform values."""
    layer = layer_of(x, weight, spec)
    cells, uniform = empty_halves(x, layer)
    _convolve(CELLS, layer, x.shape[0], in_format(x, torch.channels_last), cells, uniform, weight, bias)
    return cells, uniform


def backward(grad: Tensor, x: Tensor, weight: Tensor, spec: CombSpec, needs: Needs) -> Gradients:
    return backward_halves(*split(grad, layer_of(x, weight, spec)), x, weight, spec, needs)


def backward_halves(
    cells: Tensor, uniform: Tensor, x: Tensor, weight: Tensor, spec: CombSpec, needs: Needs
) -> Gradients:
    """Gradients of input, weight and bias, from those of the two halves."""
    layer, cells, uniform = layer_of(x, weight, spec), cells.contiguous(), uniform.contiguous()
    grad_x = grad_weight = grad_bias = None
    if needs[1] or needs[2]:
        grad_weight, grad_bias = _correlate(layer, in_format(x, torch.channels_last), cells, weight)
    if needs[0]:
        grad_x = _empty_image(x, x.shape)
        _convolve(INPUT_GRADIENT, layer, x.shape[0], cells, grad_x, uniform, weight, None)
        grad_x = in_format(grad_x, result_format(x, weight))
    return grad_x, grad_weight, grad_bias


def _empty_image(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _threads(layer: Layer, batch: int, weight: Tensor) -> int:
    return threads_for(batch * layer.pairs * weight.numel())


def _weight_steps(weight: Tensor) -> dict[str, int]:
    """Steps of a dense weight. Exactly one of input and tap has step 1, which `copy_box` relies on."""
    _, inputs, rows, cols = weight.shape
    taps = rows * cols
    in_step, tap_step = (taps, 1) if weight.is_contiguous() else (1, inputs)
    return {"out_step": inputs * taps, "in_step": in_step, "tap_step": tap_step if taps > 1 else 0}


def _convolve(
    mode: int,
    layer: Layer,
    batch: int,
    source: Tensor,
    target: Tensor,
    uniform: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
) -> None:
    if batch == 0:
        return
    plan = convolution_plan(layer, batch, _threads(layer, batch, weight), mode)
    weight = weight.contiguous(memory_format=result_format(weight, weight))
    bias = None if bias is None else bias.contiguous()
    convolve(
        source=source.data_ptr(),
        target=target.data_ptr(),
        uniform=0 if uniform is None else uniform.data_ptr(),
        weight=weight.data_ptr(),
        bias=0 if bias is None else bias.data_ptr(),
        **_weight_steps(weight),
        **plan.fields,
    )


def _correlate(layer: Layer, x: Tensor, cells: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    memory_format = result_format(weight, weight)
    if x.shape[0] == 0:
        return torch.zeros_like(weight, memory_format=memory_format), weight.new_zeros(layer.out_channels)
    plan = correlation_plan(layer, x.shape[0], _threads(layer, x.shape[0], weight))
    parts = plan.fields["parts"]
    shape = (parts * layer.out_channels, *weight.shape[1:])
    weights = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)
    biases = x.new_empty(shape[0])
    correlate(
        source=x.data_ptr(),
        cells=cells.data_ptr(),
        weight=weights.data_ptr(),
        bias=biases.data_ptr(),
        **_weight_steps(weights),
        **plan.fields,
    )
    if parts == 1:
        return weights, biases
    grad_weight = torch.empty_like(weight, memory_format=memory_format)
    return torch.sum(weights.unflatten(0, (parts, -1)), 0, out=grad_weight), biases.view(parts, -1).sum(0)


def load_kernels() -> None:
    """Compile or load them all now, and run none."""
    for kernel in (convolve, correlate, exchange, relayout):
        kernel.load()
