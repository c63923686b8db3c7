"""The digit network of Mamalet and Garcia (ICANN 2012, Section 3.1), in its six variants."""

from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cnnbench_layers.chain import TableChain, runs_only
from cnnbench_layers.conversions import COLS, ROWS, absorb_mean, absorb_scale
from cnnbench_layers.sparse import TableConv2d
from cnnbench_layers.subsampling import Subsampling2d
from cnnbench_layers.wiring import depthwise_table

INPUT_SHAPE = (1, 32, 32)
KERNEL = 5
PASS_AXES = {"": (ROWS, COLS), "h": (COLS,), "v": (ROWS,)}


class Variant(NamedTuple):
    fused: bool  # whether the convolutions also subsample
    passes: tuple[str, ...]  # keys of PASS_AXES


VARIANTS = {
    "standard": Variant(False, ("",)),
    "cs": Variant(True, ("",)),
    "sep-hv": Variant(False, ("h", "v")),
    "sep-vh": Variant(False, ("v", "h")),
    "cs-sep-hv": Variant(True, ("h", "v")),
    "cs-sep-vh": Variant(True, ("v", "h")),
}


def _stage(variant: Variant, number: int, inputs: int, table: list[tuple[int, ...]]) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module] = {}
    prefix, length, step = ("CS", KERNEL + 1, 2) if variant.fused else ("C", KERNEL, 1)
    for direction in variant.passes:
        rows, cols = ((length, step) if axis in PASS_AXES[direction] else (1, 1) for axis in (ROWS, COLS))
        kernel, stride = zip(rows, cols, strict=True)
        layers[f"{prefix}{direction}{number}"] = TableConv2d(inputs, table, kernel, stride)
        inputs, table = len(table), list(depthwise_table(len(table)))
    if not variant.fused:
        layers[f"S{number}"] = Subsampling2d(inputs)
    return {**layers, f"tanh{number}": nn.Tanh()}


def _neurons(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
    nn.init.zeros_(layer.bias)
    return layer


class LeNet(nn.Module):
    """Maps normalised N x 1 x 32 x 32 images to logits. Layers carry the paper's names.

    `impl` is `torch` (masked dense layers), `numba` (CPU kernels, float32) or `auto`.
    """

    def __init__(self, filter: str, impl: str = "auto", classes: int = 10) -> None:
        super().__init__()
        if filter not in VARIANTS:
            raise ValueError(f"LeNet's filter must be one of {', '.join(VARIANTS)}, not {filter!r}")
        if classes < 1:
            raise ValueError(f"classes must be positive, not {classes}")
        self.filter, self.classes = filter, classes
        singles = [single for single in depthwise_table(15) for _ in range(2)]
        layers = {
            **_stage(VARIANTS[filter], 1, 1, [(0,)] * 6),
            **_stage(VARIANTS[filter], 2, 6, list(combinations(range(6), 2))),
            "N1": TableConv2d(15, [*singles, *combinations(range(15), 2)], 5),
            "flatten": nn.Flatten(),
            "tanh3": nn.Tanh(),
            "N2": _neurons(135, 50),
            "tanh4": nn.Tanh(),
            "N3": _neurons(50, classes),
        }
        self.layers = TableChain(layers, impl=impl)

    @property
    def macs(self) -> int:
        """One image's forward multiply-adds in convolutions and neurons, over existing connections only."""
        return self.layers.macs(INPUT_SHAPE)

    def implementation(self, x: Tensor) -> str:
        """The implementation that a call on `x` uses."""
        return self.layers.implementation(_checked(x))

    def forward(self, x: Tensor) -> Tensor:
        x = _checked(x)
        if self.layers.impl == "torch" and x.is_cpu:
            # As measured: channels-last is faster, except for predicting with square kernels.
            planar = not torch.is_grad_enabled() and len(VARIANTS[self.filter].passes) == 1
            x = x.to(memory_format=torch.contiguous_format if planar else torch.channels_last)
        return self.layers(x)

    def backpropagate(self, x: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor | None:
        """See `TableChain.backpropagate`."""
        return self.layers.backpropagate(_checked(x), labels, label_smoothing) if runs_only(self, LeNet) else None

    def feature_maps(self, x: Tensor) -> dict[str, Tensor]:
        """The input and both stages' maps by layer name, in order. A stage's last maps include its tanh."""
        maps = {"input": _checked(x)}
        for name, layer in self.layers.named_children():
            if name == "N1":
                break
            x = maps[next(reversed(maps)) if isinstance(layer, nn.Tanh) else name] = layer(x)
        return maps

    @torch.no_grad()
    def fused(self) -> "LeNet":
        """A network with the same predictions whose convolutions also do the subsampling."""
        variant = VARIANTS[self.filter]
        if variant.fused:
            raise ValueError(f"a {self.filter} network is already fused")
        name = next(name for name, other in VARIANTS.items() if other == variant._replace(fused=True))
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            result = LeNet(name, self.layers.impl, self.classes)
        state = {key: value for key, value in self.layers.state_dict().items() if key.startswith("N")}
        layers: dict[str, Any] = dict(self.layers.named_children())
        for number in (1, 2):
            pool = layers[f"S{number}"]
            for direction in variant.passes:
                conv = layers[f"C{direction}{number}"]
                weight, bias = absorb_mean(conv.weight, *PASS_AXES[direction]), conv.bias
                if direction == variant.passes[-1]:
                    owners = [target for target, _ in conv.wiring.connections]
                    weight, bias = absorb_scale(weight, bias, pool, owners)
                state |= {f"CS{direction}{number}.weight": weight, f"CS{direction}{number}.bias": bias}
        result.to(state["N1.weight"]).layers.load_state_dict(state)
        return result.train(self.training)


def _checked(x: Tensor) -> Tensor:
    if x.shape[1:] != INPUT_SHAPE:
        raise ValueError(f"LeNet takes images of shape N x 1 x 32 x 32, not {tuple(x.shape)}")
    return x
