"""A sequence of thin layers that runs as one kernel."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors
from torch.nn.modules.module import _has_any_global_hook

from cnnbench_layers import chain_ops, wiring
from cnnbench_layers.choice import UnsupportedCall, operand_obstacle, wants_stock_operators
from cnnbench_layers.eager import needs_graph
from cnnbench_layers.geometry import check_choice
from cnnbench_layers.kernels import numba as cpu_kernels
from cnnbench_layers.ops import differentiable_gradients, spread, wants_stock_gradients
from cnnbench_layers.sparse import TableConv2d
from cnnbench_layers.subsampling import Subsampling2d

IMPLS = ("auto", "torch", "numba")
WEIGHTED = (TableConv2d, Subsampling2d, nn.Linear)
# What `auto` gives to the kernel, which unrolls whole rows and relies on a block of images staying in cache.
THIN_WIDTH, THIN_ELEMENTS = 256, 16_384


class TableChain(nn.Module):
    """Applies named layers in order: `TableConv2d`, `Subsampling2d`, `nn.Linear`, `nn.Tanh`, `nn.Flatten`.

    With `impl="torch"` each layer is called. With `impl="numba"` code is generated for the whole chain and
    the input's size, which suits small maps. `auto` takes the kernel for those, where it can serve the call.
    """

    def __init__(self, layers: Mapping[str, nn.Module], *, impl: str = "auto") -> None:
        super().__init__()
        check_choice("impl", impl, IMPLS)
        self.impl = impl
        for name, layer in layers.items():
            self.add_module(name, layer)

    def layers(self) -> list[Any]:
        """Unlike `children`, this repeats a layer that is used twice."""
        return list(self._modules.values())

    def macs(self, shape: wiring.Shape) -> int:
        """The multiply-adds of convolutions and neurons for one input of this shape."""
        return sum(stage.macs for stage in wiring.stages(tuple(map(_step, self.layers())), shape))

    def implementation(self, x: Tensor) -> str:
        """The implementation that a call on `x` uses."""
        return "torch" if self._kernel_call(x) is None else "numba"

    def forward(self, x: Tensor) -> Tensor:
        call = self._kernel_call(x)
        if call is None:
            for layer in self.layers():
                x = layer(x)
            return x
        chain, parameters = call
        if needs_graph((x, *parameters)):
            return _Kernels.apply(self, chain, x, *parameters)
        return chain_ops.table_chain(x, parameters, chain, False)[0]

    def backpropagate(self, x: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor | None:
        """In one launch, add the gradients of the mean cross-entropy to each `.grad`, and return that loss.

        Where a call or autograd has more to do than that, it does nothing and returns None.
        """
        call = self._kernel_call(x)
        if call is None or not runs_only(self, TableChain) or _has_any_global_hook():
            return None
        chain, parameters = call
        if x.requires_grad or not torch.is_grad_enabled() or not all(map(_only_accumulates, parameters)):
            return None
        with torch.no_grad():
            joined = chain_ops.table_chain_loss(x, labels, parameters, chain, label_smoothing)
            for parameter, grad in zip(parameters, _unflatten_dense_tensors(joined, parameters), strict=True):
                parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)
        return joined[-1]

    def extra_repr(self) -> str:
        return f"impl={self.impl!r}"

    def _kernel_call(self, x: Tensor) -> tuple[str, list[Tensor]] | None:
        """The encoded chain and its parameters, or None where stock operators are to run."""
        check_choice("impl", self.impl, IMPLS)
        # A compiler gains nothing from an opaque chain, and cannot trace its encoding.
        if self.impl == "torch" or (self.impl == "auto" and torch.compiler.is_compiling()):
            return None
        try:
            chain, parameters = _describe(self.layers(), x)
        except UnsupportedCall:
            if self.impl == "auto":
                return None
            raise
        return (chain, parameters) if self.impl == "numba" or _is_thin(chain) else None


def _describe(layers: list[Any], x: Tensor) -> tuple[str, list[Tensor]]:
    steps = tuple(map(_step, layers))
    parameters = [p for layer in layers if type(layer) in WEIGHTED for p in (layer.weight, layer.bias)]
    if reason := _obstacle(x, layers, parameters):
        raise UnsupportedCall("numba", reason)
    try:
        return wiring.encode(steps, tuple(x.shape[1:])), parameters
    except ValueError as misfit:
        raise UnsupportedCall("numba", str(misfit)) from None


@functools.cache
def _is_thin(chain: str) -> bool:
    stages = wiring.decode(chain)
    largest = max(math.prod(shape) for stage in stages for shape in (stage.source, *stage.parameters))
    return largest <= THIN_ELEMENTS and max(stage.source[-1] for stage in stages) <= THIN_WIDTH


def _step(layer: Any) -> wiring.Step:
    """By exact type, since a subclass may compute something else."""
    kind = type(layer)
    if kind is TableConv2d:
        return layer.wiring
    if kind is nn.Tanh:
        return "tanh"
    if kind is Subsampling2d:
        return "subsample"
    if kind is nn.Linear and layer.bias is not None:
        return wiring.Dense(layer.in_features, layer.out_features)
    if kind is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
        return "flatten"
    raise UnsupportedCall("numba", f"it has no code for {layer}")


def _obstacle(x: Tensor, layers: list[nn.Module], parameters: list[Tensor]) -> str | None:
    if reason := cpu_kernels.obstacle(x) or operand_obstacle(x, *parameters):
        return reason
    if not parameters or x.dim() not in (2, 4):
        return "it needs a layer with weights, and a batch of images or of rows"
    if torch.is_autocast_enabled("cpu"):
        return "it computes in float32, and autocast is on"
    if wants_stock_operators(x, parameters[0]):
        return "tracing, export and tensor subclasses need stock operators"
    if any(map(_has_hooks, layers)):
        return "a layer has hooks, and the kernel does not call the layers"
    return None


def runs_only(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module runs that class's `forward` and, global hooks apart, nothing else."""
    return getattr(module.forward, "__func__", None) is kind.forward and not _has_hooks(module)


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _only_accumulates(parameter: Tensor) -> bool:
    """Whether autograd would only add a contiguous gradient to `.grad`."""
    hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    return type(parameter) is nn.Parameter and parameter.requires_grad and parameter.is_contiguous() and not hooks


class _Kernels(torch.autograd.Function):
    """Not `register_autograd`, whose handling of tensor lists costs as much as a small chain does."""

    @staticmethod
    def forward(ctx: Any, module: TableChain, chain: str, x: Tensor, *parameters: Tensor) -> Tensor:
        y, kept = chain_ops.table_chain(x, parameters, chain, True)
        ctx.save_for_backward(kept, x, *parameters)
        ctx.module, ctx.chain = module, chain
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, x, *parameters = ctx.saved_tensors
        needs = ctx.needs_input_grad[2:]
        if wants_stock_gradients(grad):
            found = differentiable_gradients(functools.partial(_stock_form, ctx.module), [x, *parameters], needs, grad)
            return None, None, *spread(found, needs)
        trains = any(needs[1:])
        grad_x, joined = chain_ops.table_chain_backward(grad, kept, parameters, ctx.chain, needs[0], trains)
        gradients = _unflatten_dense_tensors(joined, parameters) if trains else [None] * len(parameters)
        return None, None, grad_x if needs[0] else None, *gradients


def _stock_form(module: TableChain, x: Tensor, *parameters: Tensor) -> Tensor:
    remaining = iter(parameters)
    for layer in module.layers():
        state = {"weight": next(remaining), "bias": next(remaining)} if type(layer) in WEIGHTED else {}
        x = torch.func.functional_call(layer, state, (x,))
    return x
