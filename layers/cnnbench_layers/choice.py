"""What stops a kernel from serving a call, whichever filter it is for."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from cnnbench_layers.geometry import ConvSpec
from cnnbench_layers.kernels import numba as cpu_kernels
from cnnbench_layers.kernels import triton as gpu_kernels

IMPLS = ("auto", "reference", "torch", "numba", "triton")


class UnsupportedCall(RuntimeError):
    """An implementation that was asked for by name cannot serve this call."""

    def __init__(self, impl: str, reason: str) -> None:
        super().__init__(impl, reason)
        self.impl, self.reason = impl, reason

    def __str__(self) -> str:
        return f"impl={self.impl!r} cannot serve this call: {self.reason}"


def suits_cpu_kernels(x: Tensor, weight: Tensor, bias: Tensor | None, spec: ConvSpec) -> bool:
    """A rule, not a race: on the CPU a seeded run must give the same weights every time."""
    return cpu_kernels.plans_quickly(spec) and not kernel_obstacle("numba", x, weight, bias, spec)


def unless_refused(impl: str, obstacle: str | None) -> str:
    if obstacle:
        raise UnsupportedCall(impl, obstacle)
    return impl


def kernel_obstacle(backend: str, x: Tensor, weight: Tensor, bias: Tensor | None, spec: ConvSpec) -> str | None:
    channels, *shape = weight.shape
    if shape != [x.shape[1] // spec.groups, spec.rows.kernel, spec.cols.kernel] or channels % spec.groups:
        return f"the weight's shape {tuple(weight.shape)} does not fit the layer"
    if bias is not None and bias.shape != (channels,):
        return f"the bias's shape {tuple(bias.shape)} does not fit the weight"
    return operand_obstacle(x, weight, bias) or (cpu_kernels if backend == "numba" else gpu_kernels).obstacle(x)


def check_unchanged(grad: Tensor, *saved: Tensor) -> None:
    if reason := operand_obstacle(grad, *saved):
        raise RuntimeError(f"a saved tensor changed between the forward and the backward pass: {reason}")


def is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def operand_obstacle(x: Tensor, *parameters: Tensor | None) -> str | None:
    """Kernels read raw memory, so they need plain tensors of one dtype on one device."""
    dtype, device = x.dtype, x.device
    for tensor in (x, *parameters):
        if tensor is None:
            continue
        if tensor.dtype != dtype or tensor.device != device:
            return f"the input is {x.dtype} on {x.device}, but a parameter is {tensor.dtype} on {tensor.device}"
        if tensor.layout != torch.strided:
            return f"it needs dense tensors, not {tensor.layout}"
    if is_transformed():
        return "it has no rule for forward-mode differentiation or torch.func transforms"
    return None


def wants_stock_operators(x: Tensor, weight: Tensor) -> bool:
    """Whether the graph is leaving this process, or a tensor subclass decides what operators mean."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return True
    if torch.compiler.is_compiling():
        return False
    return type(x) not in (Tensor, nn.Parameter) or type(weight) not in (Tensor, nn.Parameter)
