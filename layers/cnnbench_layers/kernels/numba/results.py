"""The tensors that every family of kernels writes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cnnbench_layers.kernels.numba.compiling import inlined
from cnnbench_layers.kernels.numba.copying import share
from cnnbench_layers.kernels.numba.target import LANES
from cnnbench_layers.kernels.numba.threads import Launch, kernel, threads_for
from cnnbench_layers.kernels.numba.vector import add, floats, load_part, store_part
from cnnbench_layers.replay import CPU, fresh

Needs = Sequence[bool]  # the gradients of input, weight and bias
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def new_floats(shape: tuple[int, ...], memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    return fresh(torch.empty(shape, dtype=torch.float32, device=CPU, memory_format=memory_format))


def new_channels_last(shape: tuple[int, ...], wanted: torch.memory_format) -> Tensor:
    """For `in_format` to convert. Where both layouts are the same bytes it would not, so the strides are set now."""
    return new_floats(shape, wanted if shape[1] == 1 or shape[2] * shape[3] == 1 else torch.channels_last)


@inlined
def _add_share(job: Any, item: int, total: Any, parts: Any, size: int) -> None:
    start, stop = share(size, item, job.items)
    for i in range(start, stop, LANES):
        value = load_part(parts, i, stop - i)
        for part in range(1, job.parts):
            value = add(value, load_part(parts, part * size + i, stop - i))
        store_part(total, i, value, stop - i)


@kernel("weight bias weights biases parts weight_size bias_size")
def add_parts(job: Any, item: int, scratch: int) -> None:
    _add_share(job, item, floats(job.weight), floats(job.weights), job.weight_size)
    _add_share(job, item, floats(job.bias), floats(job.biases), job.bias_size)


def weight_gradients(launch: Launch, parts: int, weight: Tensor, *operands: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each part of the pixels has a copy of its own, so the sum does not depend on which thread took which."""
    size, channels = weight.numel(), weight.shape[0]
    gradients = fresh(torch.empty_like(weight)), new_floats((channels,))
    copies = gradients if parts == 1 else (new_floats((parts, size)), new_floats((parts, channels)))
    launch(*copies, *operands)
    if parts > 1:
        threads = threads_for(8 * parts * size)
        add_parts.prepare(threads, threads, parts=parts, weight_size=size, bias_size=channels)(*gradients, *copies)
    return gradients
