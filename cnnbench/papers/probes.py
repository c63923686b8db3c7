"""What a comb layer connects to what, found by running and differentiating the real module."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cnnbench_layers import CombConv2d

FIRST_WEIGHT = 2


@dataclass(frozen=True)
class Masks:
    """How a stack's comb layers are masked."""

    interleave: bool
    alternate: bool  # successive layers have phase 0, 1, 0, ...


def _layer(channels: int, kernel: int, padding: int, interleave: bool | None, phase: int = 0) -> nn.Module:
    """Standard if `interleave` is None. Equal positive weights and no bias, so that no two paths cancel."""
    sizes = channels, channels, kernel
    with torch.random.fork_rng(devices=[]):
        layer: nn.Conv2d | CombConv2d = (
            nn.Conv2d(*sizes, padding=padding, bias=False)
            if interleave is None
            else CombConv2d(*sizes, padding=padding, bias=False, interleave=interleave, phase=phase, impl="torch")
        )
    layer.double().requires_grad_(False)
    layer.weight.fill_(1 / (channels * kernel**2))
    return layer


def convolved(channels: int, size: tuple[int, int], interleave: bool = True, phase: int = 0) -> Tensor:
    """C x H x W, true where the layer convolves: on a blank input only those outputs get the bias."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        layer = CombConv2d(1, channels, 1, interleave=interleave, phase=phase, impl="torch")
        assert layer.bias is not None
        layer.bias.fill_(1)
        return layer(torch.zeros(1, *size)) != 0


def matrix(size: tuple[int, int], kernel: int, phase: int | None) -> Tensor:
    """The Jacobian of an unpadded one-channel layer, outputs by inputs. Standard if `phase` is None.

    The kernel's weights are 2, 3, 4, ... in reading order, which tells them apart from the uniform mapping's 1.
    """
    layer = _layer(1, kernel, 0, None if phase is None else False, phase or 0)
    next(layer.parameters()).copy_((FIRST_WEIGHT + torch.arange(kernel**2)).view(kernel, kernel))
    blank = torch.zeros(1, 1, *size, dtype=torch.float64)
    return torch.autograd.functional.jacobian(layer, blank).reshape(-1, size[0] * size[1])


def influence(masks: Masks | None, uniform_unit: bool, layers: int, kernel: int = 3, channels: int = 2) -> list[Tensor]:
    """One output unit's gradient, summed over channels, from one layer below it down to the input.

    Each is a square centred on the unit, as wide as a standard stack's field. `masks=None` is that stack.
    """
    reach = layers * (kernel // 2)
    side = 2 * reach + 3  # room to step aside to a unit of the other kind
    maps = [torch.zeros(1, channels, side, side, dtype=torch.float64, requires_grad=True)]
    phases = [index % 2 if masks and masks.alternate else 0 for index in range(layers)]
    for phase in phases:
        maps.append(_layer(channels, kernel, kernel // 2, masks.interleave if masks else None, phase)(maps[-1]))
    row = col = reach + 1
    if masks and convolved(1, (side, side), masks.interleave, phases[-1])[0, row, col] == uniform_unit:
        col += 1
    gradients = torch.autograd.grad(maps[-1][0, 0, row, col], maps[:-1])
    window = slice(row - reach, row + reach + 1), slice(col - reach, col + reach + 1)
    return [gradient[0].sum(0)[window] for gradient in reversed(gradients)]


def pixels_seen(gradient: Tensor) -> int:
    return int(gradient.count_nonzero())
