"""Runs the CPU kernels without torch's dispatcher, and without deciding anything twice, when nothing is watching."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from cnnbench_layers.choice import is_transformed
from cnnbench_layers.replay import Operands, Replay

Call = Callable[..., Any]
with torch.inference_mode(False):
    _PLAIN_KEYS = torch._C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr()


def needs_graph(tensors: Operands) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _is_watched(tensors: Operands) -> bool:
    """Modes, tracers, transforms and the profiler must see the operator, and autocast changes the operands."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._has_torch_function(tensors)
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
        or torch._C._is_any_autocast_enabled()
        or is_transformed()
    )


def _form(tensors: Operands) -> list[Hashable] | None:
    """All that a call depends on besides its settings and values. None unless it is a plain call on the CPU."""
    if torch.compiler.is_compiling() or not (isinstance(tensors[0], Tensor) and tensors[0].is_cpu):
        return None
    if _is_watched(tensors):
        return None
    form: list[Hashable] = [torch.get_num_threads(), torch.is_grad_enabled()]
    for tensor in tensors:
        if tensor is None:
            form.append(None)
        elif torch._C._dispatch_keys(tensor).raw_repr() & ~_PLAIN_KEYS:  # lazy, wrapped, sparse or elsewhere
            return None
        else:
            form += type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad
    return form


@functools.lru_cache(1024)
def prepared(*key: Hashable) -> list[Call | None]:
    """A place for the call, empty at first."""
    return []


def shortcut(tensors: Operands, settings: Hashable, prepare: Callable[[Any], Call | None]) -> Call | None:
    """What `prepare(tensors)` gave for the first plain call with this form and these settings."""
    if (form := _form(tensors)) is None:
        return None
    place = prepared(settings, *form)
    if not place:
        place.append(prepare(tensors))
    return place[0]


class Operator:
    """A torch operator whose arguments are tensors and then settings, with a shortcut to its implementation."""

    def __init__(self, operator: Any, implementation: Call) -> None:
        self.operator, self.implementation = operator, implementation

    def prepare(self, tensors: Operands, *settings: Hashable) -> Call:
        return Replay(lambda *operands: self.implementation(*operands, *settings))

    def __call__(self, tensors: Operands, *settings: Hashable) -> Any:
        call = shortcut(tensors, (self, settings), lambda tensors: self.prepare(tensors, *settings))
        return call(*tensors) if call else self.operator(*tensors, *settings)


class Differentiable(Operator):
    """`save` and `gradients` are as `torch.library.register_autograd` takes them."""

    def __init__(self, operator: Any, implementation: Call, save: Call, gradients: Call) -> None:
        super().__init__(operator, implementation)

        def forward(ctx: Any, *arguments: Any) -> Any:
            *inputs, (replay, count) = arguments
            result = replay(*inputs[:count])
            save(ctx, inputs, result)
            return result

        def backward(ctx: Any, *grads: Any) -> Any:
            return *gradients(ctx, *grads), None

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._function: Any = type(operator._opname, (torch.autograd.Function,), methods)

    def prepare(self, tensors: Operands, *settings: Hashable) -> Call:
        replay = super().prepare(tensors, *settings)
        apply, rest = self._function.apply, (*settings, (replay, len(tensors)))
        return (lambda *operands: apply(*operands, *rest)) if needs_graph(tensors) else replay
