"""LeNet written out from the paper in float64, a map and a connection at a time."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import torch
from torch import Tensor


def convolve(
    maps: Sequence[Tensor], table: Sequence[Sequence[int]], weight: Tensor, bias: Tensor, stride: tuple[int, int]
) -> list[Tensor]:
    rows, cols = weight.shape[1:]
    windows = [source.unfold(1, rows, stride[0]).unfold(2, cols, stride[1]) for source in maps]
    kernels = iter(weight)
    return [
        offset + sum((windows[source] * next(kernels)).sum((3, 4)) for source in sources)
        for sources, offset in zip(table, bias, strict=True)
    ]


def subsample(m: Tensor, coefficient: Tensor, offset: Tensor) -> Tensor:
    return coefficient * (m[:, ::2, ::2] + m[:, ::2, 1::2] + m[:, 1::2, ::2] + m[:, 1::2, 1::2]) / 4 + offset


def lenet(name: str, state: Mapping[str, Tensor], x: Tensor) -> Tensor:
    def layer(label: str) -> tuple[Tensor, Tensor]:
        return state[f"layers.{label}.weight"], state[f"layers.{label}.bias"]

    fused = name.startswith("cs")
    prefix, step = ("CS", 2) if fused else ("C", 1)
    maps = [x[:, 0]]
    for stage, table in ((1, [(0,)] * 6), (2, list(combinations(range(6), 2)))):
        if "sep" in name:
            first, second = name[-2:]
            strides = {"h": (1, step), "v": (step, 1)}
            maps = convolve(maps, table, *layer(f"{prefix}{first}{stage}"), strides[first])
            own_map = [(j,) for j in range(len(maps))]
            maps = convolve(maps, own_map, *layer(f"{prefix}{second}{stage}"), strides[second])
        else:
            maps = convolve(maps, table, *layer(f"{prefix}{stage}"), (step, step))
        if not fused:
            maps = list(map(subsample, maps, *layer(f"S{stage}")))
        maps = [m.tanh() for m in maps]
    neurons = [(j // 2,) for j in range(30)] + list(combinations(range(15), 2))
    y = torch.cat(convolve(maps, neurons, *layer("N1"), (1, 1)), 1).flatten(1).tanh()
    (hidden, hidden_bias), (output, output_bias) = layer("N2"), layer("N3")
    return (y @ hidden.T + hidden_bias).tanh() @ output.T + output_bias
