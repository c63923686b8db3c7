"""The chain kernels as torch operators, with their shapes and FLOP formulas. `chain` is `wiring.encode`'s."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cnnbench_layers import wiring
from cnnbench_layers.kernels import numba as cpu_kernels
from cnnbench_layers.ops import define

if TYPE_CHECKING:
    from cnnbench_layers.kernels.numba.sparse.chain import Launcher


@functools.cache
def _launcher(chain: str) -> "Launcher":
    from cnnbench_layers.kernels.numba.sparse.chain import Launcher

    return Launcher(chain)


def _checked(tensors: list[Tensor], shapes: list[wiring.Shape]) -> list[Tensor]:
    """Kernels read raw memory and trust these shapes."""
    if [tensor.shape for tensor in tensors] != shapes:
        raise ValueError(f"the chain needs shapes {shapes}, not {[tuple(t.shape) for t in tensors]}")
    if reason := next(filter(None, map(cpu_kernels.obstacle, tensors)), None):
        raise ValueError(f"the chain's kernel cannot run: {reason}")
    return [tensor.contiguous() for tensor in tensors]


def _empty_outputs(x: Tensor, parameters: list[Tensor], chain: str, keep: bool) -> tuple[Tensor, Tensor]:
    batch = x.shape[0]
    kept = x.new_empty(_launcher(chain).kept_shape(batch) if keep else 0)
    return x.new_empty(batch, *wiring.decode(chain)[-1].target), kept


def _checked_inputs(x: Tensor, parameters: list[Tensor], chain: str) -> list[Tensor]:
    shape = (x.shape[0], *wiring.decode(chain)[0].source)
    return _checked([x, *parameters], [shape, *wiring.parameter_shapes(chain)])


def _forward(x: Tensor, parameters: list[Tensor], chain: str, keep: bool) -> tuple[Tensor, Tensor]:
    x, *parameters = _checked_inputs(x, parameters, chain)
    y, kept = _empty_outputs(x, parameters, chain, keep)
    _launcher(chain).forward(y, kept, x, parameters)
    return y, kept


def _empty_input_gradient(grad: Tensor, chain: str, needed: bool) -> Tensor:
    return grad.new_empty((grad.shape[0], *wiring.decode(chain)[0].source) if needed else 0)


def _backward(
    grad: Tensor, kept: Tensor, parameters: list[Tensor], chain: str, needs_input: bool, trains: bool
) -> tuple[Tensor, Tensor]:
    batch, launcher = grad.shape[0], _launcher(chain)
    shapes = [(batch, *wiring.decode(chain)[-1].target), launcher.kept_shape(batch)]
    grad, kept, *parameters = _checked([grad, kept, *parameters], shapes + wiring.parameter_shapes(chain))
    grad_x = _empty_input_gradient(grad, chain, needs_input)
    return grad_x, launcher.backward(grad_x, grad, kept, parameters, trains)


def _backward_fake(
    grad: Tensor, kept: Tensor, parameters: list[Tensor], chain: str, needs_input: bool, trains: bool
) -> tuple[Tensor, Tensor]:
    count = sum(map(Tensor.numel, parameters)) if trains else 0
    return _empty_input_gradient(grad, chain, needs_input), grad.new_empty(count)


def _loss(x: Tensor, labels: Tensor, parameters: list[Tensor], chain: str, smoothing: float) -> Tensor:
    x, *parameters = _checked_inputs(x, parameters, chain)
    classes, *others = wiring.decode(chain)[-1].target
    if others or not 0 <= smoothing <= 1:
        raise ValueError("cross-entropy needs a row of logits for each image, and label smoothing from 0 to 1")
    if labels.shape != x.shape[:1] or labels.dtype != torch.int64 or not labels.is_cpu or not labels.numel():
        raise ValueError("cross-entropy needs one or more images, and an int64 label on the CPU for each")
    lowest, highest = labels.aminmax()
    if lowest.item() < 0 or highest.item() >= classes:
        raise IndexError(f"labels must be from 0 to {classes - 1}, and these are from {lowest} to {highest}")
    return _launcher(chain).loss(x, labels.contiguous(), parameters, smoothing)


def _loss_fake(x: Tensor, labels: Tensor, parameters: list[Tensor], chain: str, smoothing: float) -> Tensor:
    return x.new_empty(sum(map(Tensor.numel, parameters)) + 1)


# The second result is what the backward operator needs; it is empty unless `keep`.
table_chain = define(
    "table_chain(Tensor x, Tensor[] parameters, str chain, bool keep) -> (Tensor, Tensor)",
    _forward,
    _empty_outputs,
)
# The input's gradient, and the parameters' end to end. Each is empty unless asked for.
table_chain_backward = define(
    "table_chain_backward(Tensor grad, Tensor kept, Tensor[] parameters, str chain, bool needs_input,"
    " bool trains) -> (Tensor, Tensor)",
    _backward,
    _backward_fake,
)
# The gradients of the mean cross-entropy by the parameters, end to end, and then that loss.
table_chain_loss = define(
    "table_chain_loss(Tensor x, Tensor labels, Tensor[] parameters, str chain, float smoothing) -> Tensor",
    _loss,
    _loss_fake,
)


def _macs(chain: str, first: int = 0) -> int:
    return sum(stage.macs for stage in wiring.decode(chain)[first:])


@register_flop_formula(torch.ops.cnnbench.table_chain)
def _forward_flops(x: Any, parameters: Any, chain: str, keep: bool, **_: Any) -> int:
    return 2 * x[0] * _macs(chain)


@register_flop_formula(torch.ops.cnnbench.table_chain_backward)
def _backward_flops(
    grad: Any, kept: Any, parameters: Any, chain: str, needs_input: bool, trains: bool, **_: Any
) -> int:
    return 2 * grad[0] * (_macs(chain) * trains + _macs(chain, first=0 if needs_input else 1))


@register_flop_formula(torch.ops.cnnbench.table_chain_loss)
def _loss_flops(x: Any, labels: Any, parameters: Any, chain: str, smoothing: float, **_: Any) -> int:
    return 2 * x[0] * (2 * _macs(chain) + _macs(chain, first=1))
