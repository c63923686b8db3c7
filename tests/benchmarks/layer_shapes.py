"""Layers for `layer_speed.py`: drawn at random, or from real networks."""

import random

from cnnbench import costs
from cnnbench.records import Conv, Workload

# (cin, cout, k, size, stride, dilation, groups)
NETWORKS = {
    "vgg": [(3, 64, 3, 224), (64, 64, 3, 224), (64, 128, 3, 112), (256, 256, 3, 56), (512, 512, 3, 14)],
    "resnet": [(3, 64, 7, 224, 2), (64, 64, 3, 56), (128, 128, 3, 56, 2), (256, 256, 3, 14), (512, 512, 3, 7)],
    "resnext": [(128, 128, 3, 56, 1, 1, 32), (512, 512, 3, 14, 1, 1, 32)],
    "deeplab": [(256, 256, 3, 33, 1, 2), (512, 256, 3, 33, 1, 6)],
    "mobilenet": [
        (3, 32, 3, 224, 2),
        *((c, c, k, size, stride, 1, c) for c, k, size, stride in [(32, 3, 112, 1), (96, 3, 112, 2), (144, 3, 56, 1)]),
        *((c, c, k, size, 1, 1, c) for c, k, size in [(120, 5, 28), (384, 3, 14), (672, 5, 14), (960, 3, 7)]),
    ],
    "u-net": [(1, 64, 3, 512), (128, 64, 3, 128), (1024, 512, 3, 16), (64, 2, 3, 256)],
    "papers": [
        (1, 6, 5, 32),
        (6, 16, 5, 14),
        (3, 32, 3, 32),
        (32, 32, 3, 32),
        (96, 96, 3, 8),
        (728, 728, 3, 8, 1, 1, 728),
    ],
}


def layer(batch, cin, cout, k, size, stride=1, dilation=1, groups=1):
    conv = Conv(cin, cout, (k, k), (stride, stride), (dilation * (k // 2),) * 2, (dilation, dilation), groups)
    return Workload(conv, batch, (size, size), k)


def effort(work):
    """Roughly the dense layer's time, in multiply-adds. Few channels leave lanes idle, and moving data is not free."""
    cost, conv = costs.standard(work), work.conv
    idle = max(1, 16 * conv.groups / conv.cout) if conv.groups < conv.cin or conv.cin == 1 else 1
    return idle * cost.macs(work, "forward") + 20 * cost.traffic(work, "forward", 0)


def _channels(draw):
    return draw.choice([round(2 ** draw.uniform(0, 10)), 2 ** draw.randint(3, 9), draw.choice([1, 3, 24, 48, 96])])


def _batch_and_size(draw):
    return round(2 ** draw.uniform(0, 8)), round(2 ** draw.uniform(1, 9))


def _wide(draw):
    batch, size = draw.choice((1, 2, 4, 8, 16, 32, 64)), draw.randint(7, 64)
    cin, cout = (draw.choice((64, 80, 96, 128, 160, 192, 256, 320, 384, 512)) for _ in range(2))
    return layer(batch, cin, cout, draw.choice((3, 5)), size)


def _any(draw):
    (batch, size), groups = _batch_and_size(draw), draw.choice([1] * 12 + [2, 8, 32])
    cin, cout = (groups * max(1, _channels(draw) // groups) for _ in range(2))
    stride, dilation = draw.choice([(1, 1)] * 5 + [(2, 1), (1, 2)])
    return layer(batch, cin, cout, draw.choice((1, 2, 3, 3, 3, 3, 5, 5, 7)), size, stride, dilation, groups)


def _depthwise(draw):
    (batch, size), channels = _batch_and_size(draw), max(2, _channels(draw))
    return layer(batch, channels, channels, draw.choice((3, 3, 5, 7)), size, draw.choice((1, 1, 1, 2)), 1, channels)


def _network(draw):
    return layer(2 ** draw.randint(0, 8), *draw.choice([shape for shapes in NETWORKS.values() for shape in shapes]))


# How to draw a layer, and the least and most effort that it may take.
SETS = {
    "wide": (_wide, 2e8, 3e9),
    "any": (_any, 2e7, 1.5e9),
    "depthwise": (_depthwise, 2e7, 5e8),
    "networks": (_network, 5e7, 2.5e9),
    "tiny": (_any, 0, 2e6),
}


def draw_layers(name, seed):
    (make, least, most), draw = SETS[name], random.Random(seed)
    while True:
        if least < effort(work := make(draw)) < most:
            yield work
