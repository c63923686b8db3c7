"""Compares a float32 result, and all its gradients, with a float64 one."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


@torch.no_grad()
def perturbed(model: Model) -> Model:
    """Biases start at zero and coefficients at one, which would hide faults in their use."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def assert_near(actual: Tensor, expected: Tensor) -> None:
    scale = expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=3e-5 * scale)


def assert_same_function(
    y: Tensor, operands: Sequence[Tensor], exact: Tensor, exact_operands: Sequence[Tensor]
) -> None:
    assert_near(y, exact)
    grad = torch.randn_like(y)
    gradients = torch.autograd.grad(y, operands, grad), torch.autograd.grad(exact, exact_operands, grad.double())
    for actual, expected in zip(*gradients, strict=True):
        assert_near(actual, expected)
