"""The tensors that every family of kernels writes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cnnbench_layers.kernels.numba.threads import CPU, Launch

Needs = Sequence[bool]  # the gradients of input, weight and bias
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def new_image(shape: tuple[int, ...], memory_format: torch.memory_format) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=CPU, memory_format=memory_format)


def new_channels_last(shape: tuple[int, ...], wanted: torch.memory_format) -> Tensor:
    """For `in_format` to convert. Where both layouts are the same bytes it would not, so the strides are set now."""
    return new_image(shape, wanted if shape[1] == 1 or shape[2] * shape[3] == 1 else torch.channels_last)


def weight_gradients(launch: Launch, parts: int, weight: Tensor, *operands: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each part of the pixels has a copy of its own, so the sum does not depend on which thread took which."""
    if parts == 1:
        grad_weight, grad_bias = torch.empty_like(weight), weight.new_empty(weight.shape[0])
        launch(grad_weight, grad_bias, *operands)
        return grad_weight, grad_bias
    weights = weight.new_empty_strided((parts, *weight.shape), (weight.numel(), *weight.stride()))
    biases = weight.new_empty(parts, weight.shape[0])
    launch(weights, biases, *operands)
    return torch.sum(weights, 0, out=torch.empty_like(weight)), biases.sum(0)
