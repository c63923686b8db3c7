"""Xception (Chollet, 2017) for 32x32 images, with and without squeeze-and-excitation (Hu et al., 2018).

As in the comb paper's Section 4.3, the stem and the exit flow have stride 1, and only the depthwise layers
take the filter.
"""

from itertools import pairwise

from torch import Tensor, nn

from cnnbench.models.blocks import Blocks
from cnnbench.models.plain import classifier

MIDDLE_BLOCKS = 8
SE_RATIO = 8


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(1, channels // SE_RATIO)
        self.gate = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3)))[:, :, None, None]


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def _normalised(cin: int, cout: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(cin, cout, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(cout)]


def _separable(blocks: Blocks, cin: int, cout: int) -> nn.Sequential:
    return nn.Sequential(blocks.conv(cin, cin, groups=cin), *_normalised(cin, cout, 1))


def _branch(blocks: Blocks, *widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for step in pairwise(widths) for layer in (nn.ReLU(), _separable(blocks, *step))))


def _transition(blocks: Blocks, cin: int, middle: int, cout: int, stride: int) -> Residual:
    branch = _branch(blocks, cin, middle, cout).append(nn.MaxPool2d(3, stride, 1))
    return Residual(branch, nn.Sequential(*_normalised(cin, cout, 1, stride)))


def xception(blocks: Blocks, channels: int, classes: int) -> nn.Module:
    first, stem, small, medium, wide, *exits = map(blocks.scaled, (32, 64, 128, 256, 728, 1024, 1536, 2048))
    layers = nn.Sequential(*_normalised(channels, first, 3), nn.ReLU(), *_normalised(first, stem, 3), nn.ReLU())
    for cin, cout in pairwise((stem, small, medium, wide)):
        layers.append(_transition(blocks, cin, cout, cout, stride=2))
    for _ in range(MIDDLE_BLOCKS):
        branch = _branch(blocks, wide, wide, wide, wide)
        if blocks.network.model == "se-xception":
            branch.append(SqueezeExcite(wide))
        layers.append(Residual(branch, nn.Identity()))
    layers.append(_transition(blocks, wide, wide, exits[0], stride=1))
    for cin, cout in pairwise(exits):
        layers.extend([_separable(blocks, cin, cout), nn.ReLU()])
    return classifier(layers, nn.Linear(exits[-1], classes))
