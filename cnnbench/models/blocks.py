"""The one factory for convolution blocks, so that a network's layout does not know its filter."""

import dataclasses
import math

from torch import nn

from cnnbench.filters import FILTERS, Filter
from cnnbench.records import Conv, Network


class Blocks:
    """Puts the network's filter wherever it fits, and the standard convolution elsewhere."""

    def __init__(self, network: Network) -> None:
        self.network, self.filter = network, FILTERS[network.filter]
        self.placed = 0

    def scaled(self, channels: int) -> int:
        return max(1, round(channels * self.network.multiplier))

    def conv(self, cin: int, cout: int, groups: int = 1) -> nn.Module:
        """A padded 3x3 filter alone, with no bias."""
        entry, conv = self._place(Conv(cin, cout, (3, 3), padding=(1, 1), groups=groups, bias=False), pool=False)
        return _labelled(entry.build(conv, "auto"), entry, conv)

    def block(self, cin: int, cout: int, pool: bool = False) -> nn.Sequential:
        """A padded 3x3 filter, ReLU and BatchNorm; with `pool`, a 2x2 max-pool unless the filter subsamples."""
        entry, conv = self._place(Conv(cin, cout, (3, 3), padding=(1, 1)), pool)
        if entry.block is not None:
            layers = [_labelled(entry.block(conv, self.network.norm), entry, conv)]
        else:
            layers = [_labelled(entry.build(conv, "auto"), entry, conv), nn.ReLU(inplace=True), nn.BatchNorm2d(cout)]
        return nn.Sequential(*layers, *([nn.MaxPool2d(2)] if pool and not entry.pools else []))

    def _place(self, conv: Conv, pool: bool) -> tuple[Filter, Conv]:
        if self.filter.misfit(conv) or (self.filter.pools and not pool):
            return FILTERS["standard"], conv
        self.placed += 1
        return self.filter, dataclasses.replace(conv, interleave=self.network.interleave, phase=(self.placed - 1) % 2)


def _labelled(module: nn.Module, entry: Filter, conv: Conv) -> nn.Module:
    """`count_macs` asks the filter's own entry what the module costs."""
    module.__dict__["replaces"] = entry.name, conv
    return module


def initialise(model: nn.Module) -> None:
    """He's initialisation for convolutions. Its factor of two makes up for a ReLU, so it is used once a module.

    Linear layers keep torch's smaller default: with He's, and no BatchNorm, VGG's head diverges at a rate of 0.1.
    """
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.Linear):
            continue
        gain = 2
        for parameter in module.parameters(recurse=False):
            if parameter.dim() == 1:
                nn.init.zeros_(parameter)
            else:
                nn.init.normal_(parameter, std=math.sqrt(gain / math.prod(parameter.shape[1:])))
                gain = 1
