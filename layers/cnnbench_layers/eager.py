"""Calls an operator's Python code directly when nothing is watching, which saves the dispatcher's two round trips."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

with torch.inference_mode(False):
    _PLAIN_KEYS = torch._C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr()


def _is_unwatched(arguments: Sequence[Any]) -> bool:
    """Compilers, tracers, modes and the profiler must see the operator, and lazy or wrapped tensors need it."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return False
    keys = 0
    for argument in arguments:
        if isinstance(argument, Tensor):
            keys |= torch._C._dispatch_keys(argument).raw_repr()
    return not (keys & ~_PLAIN_KEYS or torch.autograd._profiler_enabled() or torch._C._has_torch_function(arguments))


def direct(operator: Any, implementation: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator that has no gradient."""
    return lambda *arguments: (implementation if _is_unwatched(arguments) else operator)(*arguments)


def differentiable(
    operator: Any, implementation: Callable[..., Any], save: Callable[..., None], gradients: Callable[..., Any]
) -> Callable[..., Any]:
    """`save` and `gradients` are as `torch.library.register_autograd` takes them."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        result = implementation(*arguments)
        save(ctx, arguments, result)
        return result

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(operator._opname, (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Any:
        if not _is_unwatched(arguments):
            return operator(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return function.apply(*arguments)
        return implementation(*arguments)

    return call
