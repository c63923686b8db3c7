"""Networks without branches: the comb paper's stacks (Section 4.2) and its VGGs (Section 4.3)."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from cnnbench.models.blocks import Blocks

VGG_WIDTHS = (64, 128, 256, 512, 512)
VGG_STAGES = {"vgg11": (1, 1, 2, 2, 2), "vgg13": (2, 2, 2, 2, 2), "vgg16": (2, 2, 3, 3, 3), "vgg19": (2, 2, 4, 4, 4)}
VGG_HIDDEN = 4096


def _stages(blocks: Blocks, channels: int, widths: Sequence[int], depths: Sequence[int], pools: int) -> nn.Sequential:
    layers = nn.Sequential()
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for index in range(depth):
            layers.append(blocks.block(channels, blocks.scaled(width), pool=index == depth - 1 and stage < pools))
            channels = blocks.scaled(width)
    return layers


def classifier(features: nn.Module, *head: nn.Module) -> nn.Sequential:
    """`features`, a mean over the map, then `head`."""
    return nn.Sequential(
        OrderedDict(features=features, head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head))
    )


def stack(blocks: Blocks, channels: int, classes: int) -> nn.Module:
    """The paper gives only depth and width. Three nearly equal stages with two max-pools are our reading."""
    depth, width = blocks.network.depth, blocks.network.width
    assert depth is not None and width is not None
    features = _stages(blocks, channels, [width] * 3, [(depth + 2 - stage) // 3 for stage in range(3)], pools=2)
    return classifier(features, nn.Linear(blocks.scaled(width), classes))


def vgg(blocks: Blocks, channels: int, classes: int) -> nn.Module:
    return classifier(
        _stages(blocks, channels, VGG_WIDTHS, VGG_STAGES[blocks.network.model], pools=5),
        nn.Linear(blocks.scaled(VGG_WIDTHS[-1]), VGG_HIDDEN),
        nn.ReLU(inplace=True),
        nn.Linear(VGG_HIDDEN, VGG_HIDDEN),
        nn.ReLU(inplace=True),
        nn.Linear(VGG_HIDDEN, classes),
    )
