"""The papers' networks, built from a `Network` record."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cnnbench.errors import BadInput
from cnnbench.filters import FILTERS
from cnnbench.models import lenet, plain, xception
from cnnbench.models.blocks import Blocks, initialise
from cnnbench.records import Network, Workload

Shape = tuple[int, int, int]

LAYOUTS: dict[str, Callable[[Blocks, int, int], nn.Module]] = {
    "stack": plain.stack,
    **dict.fromkeys(plain.VGG_STAGES, plain.vgg),
    **dict.fromkeys(("xception", "se-xception"), xception.xception),
}


def filters_for(model: str) -> list[str]:
    """The filters that have a place in this model."""
    if model == "lenet":
        return list(lenet.VARIANTS)
    # Xception has no 2x2 pooling for a fused filter to take over.
    return [name for name, entry in FILTERS.items() if not (entry.pools and "xception" in model)]


def configure(network: Network) -> Network:
    """Refuse a filter that has no place in the model, and reset the options that do not apply to it."""
    if network.filter not in filters_for(network.model):
        choices = ", ".join(filters_for(network.model))
        raise BadInput(f"{network.filter} has no place in {network.model}. Choose from {choices}.")
    if network.filter != "comb":
        return dataclasses.replace(network, interleave=True, norm="pre")
    if network.norm == "post" and "xception" in network.model:
        raise BadInput(f"{network.model} has no BatchNorm directly after its comb layers. Leave out --norm.")
    return network


def build(network: Network, shape: Shape, classes: int) -> nn.Module:
    """With fresh weights from torch's generator. `shape` is one input image's."""
    if network.model == "lenet":
        if shape != lenet.INPUT_SHAPE:
            raise BadInput(
                f"lenet takes grey images of at most 32x32, and these are {'x'.join(map(str, shape))}. "
                "Choose other data, or a model such as stack."
            )
        return lenet.LeNet(network.filter, classes=classes)
    model = LAYOUTS[network.model](Blocks(network), shape[0], classes)
    initialise(model)
    return model


def skeleton(network: Network, shape: Shape, classes: int) -> nn.Module:
    """The model's shapes, with no memory behind them."""
    with torch.device("meta"):
        return build(network, shape, classes).eval()


def layer_macs(model: nn.Module, shape: Shape) -> list[tuple[nn.Module, int, int]]:
    """(layer, its MACs for one image, how many of them are comb's sums), in the order of execution."""
    found = []

    def record(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if hasattr(module, "replaces"):
            name, conv = module.replaces
            work = Workload(conv, 1, (inputs[0].shape[2], inputs[0].shape[3]), conv.kernel[0])
            cost = FILTERS[name].cost(work)
            found.append((module, cost.macs(work, "forward"), cost.sums))
        elif isinstance(module, nn.Conv2d | nn.Linear):
            found.append((module, output.numel() * module.weight[0].numel(), 0))

    hooks = [module.register_forward_hook(record) for module in model.modules()]
    with torch.no_grad():
        model(next(model.parameters()).new_zeros(1, *shape))
    for hook in hooks:
        hook.remove()
    return found


@functools.cache
def count_macs(network: Network, shape: Shape, classes: int) -> int:
    """One image's forward pass: convolutions, linear layers and comb's sums."""
    model = skeleton(network, shape, classes)
    return model.macs if isinstance(model, lenet.LeNet) else sum(macs for _, macs, _ in layer_macs(model, shape))


def equal_cost_rival(network: Network, shape: Shape, classes: int) -> Network:
    """The standard network, narrowed in steps of 1% until its MACs are nearest to this one's."""

    def rival(percent: int) -> Network:
        return dataclasses.replace(network.baseline, multiplier=round(network.multiplier * percent / 100, 4))

    def excess(percent: int) -> int:
        return count_macs(rival(percent), shape, classes) - count_macs(network, shape, classes)

    low, high = 1, 100
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if excess(middle) < 0 else (low, middle)
    return rival(min(high, low, key=lambda percent: abs(excess(percent))))
