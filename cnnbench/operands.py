"""A layer with its tensors, as the callable that instruments run."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cnnbench.records import Pass, Workload
from cnnbench_layers.surgery import copy_of

LAYOUTS = {"channels-first": torch.contiguous_format, "channels-last": torch.channels_last}


@dataclass(frozen=True)
class LayerCall:
    """The forward pass, or with `grad` the training pass. Returns the output and then the gradients."""

    module: nn.Module
    x: Tensor
    grad: Tensor | None  # of the output
    leaves: tuple[Tensor, ...]

    @classmethod
    def of(cls, module: nn.Module, x: Tensor, grad: Tensor | None, input_grad: bool) -> "LayerCall":
        x = x.detach().requires_grad_(grad is not None and input_grad)
        module.train(grad is not None).requires_grad_(grad is not None)  # a forward pass records no graph
        return cls(module, x, grad, (*([x] if x.requires_grad else []), *module.parameters()))

    def __call__(self) -> tuple[Tensor, ...]:
        y = self.module(self.x)
        if self.grad is None:
            return (y,)
        if not y.requires_grad:  # nothing is convolved at this size
            return y, *map(torch.zeros_like, self.leaves)
        return y.detach(), *torch.autograd.grad(y, self.leaves, self.grad, materialize_grads=True)

    def copy(self, layout: str, sharing: "LayerCall | None" = None) -> "LayerCall":
        """A copy in fresh memory, with input, weights and gradient all in this layout.

        With `sharing` it reads that call's input and gradient, so that neither evicts the other's from cache.
        """
        memory_format = LAYOUTS[layout]
        module = copy_of(self.module).to(memory_format=memory_format)  # type: ignore[call-overload]
        if sharing is not None:
            return LayerCall.of(module, sharing.x, sharing.grad, self.x.requires_grad)
        grad = None if self.grad is None else self.grad.clone(memory_format=memory_format)
        return LayerCall.of(module, self.x.detach().clone(memory_format=memory_format), grad, self.x.requires_grad)

    def implementation(self) -> str:
        choose = getattr(self.module, "implementation", None)
        return "torch" if choose is None else choose(self.x)


def random_call(
    module: nn.Module, work: Workload, output_size: tuple[int, int], pass_name: Pass, device: torch.device, dtype: str
) -> LayerCall:
    """Random values, because zeros run faster on some hardware."""
    options = {"device": device, "dtype": getattr(torch, dtype)}
    x = torch.randn(work.batch, work.conv.cin, *work.size, **options)
    grad = torch.randn(work.batch, work.conv.cout, *output_size, **options) if pass_name == "train" else None
    return LayerCall.of(module.to(**options), x, grad, work.input_grad)
