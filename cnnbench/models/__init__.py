"""The papers' networks, built from a `Network` record."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cnnbench import usercode
from cnnbench.errors import BadInput
from cnnbench.fields import is_file_reference
from cnnbench.filters import FILTERS
from cnnbench.measure.counting import executed_macs, on_stock_operators
from cnnbench.models import lenet, plain, sources, xception
from cnnbench.models.blocks import Blocks, initialise
from cnnbench.presets import PRESETS, USUAL_STACK, published_size
from cnnbench.records import Network, Workload
from cnnbench_layers import CombConv2d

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
    return [name for name, entry in FILTERS.items() if not (entry.pools and model in ("xception", "se-xception"))]


def configure(network: Network) -> Network:
    """Refuse a filter that has no place in the model, and reset the options that do not apply to it."""
    if network.is_converted and (network.norm != "pre" or not network.interleave):
        raise BadInput("--norm and --no-interleave shape the built-in models' comb blocks. Leave them out.")
    if not network.plan and network.filter not in filters_for(network.model):
        choices = ", ".join(filters_for(network.model))
        raise BadInput(f"{network.filter} has no place in {network.model}. Choose from {choices}.")
    if network.filter != "comb":
        return dataclasses.replace(network, interleave=True, norm="pre")
    if network.norm == "post" and "xception" in network.model:
        raise BadInput(f"{network.model} has no BatchNorm directly after its comb layers. Leave out --norm.")
    return network


def build(network: Network, shape: Shape, classes: int) -> nn.Module:
    """With fresh weights from torch's generator. `shape` is one input image's."""
    if network.is_converted:
        return _converted(network, shape, classes)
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


def _converted(network: Network, shape: Shape, classes: int) -> nn.Module:
    if ":" in network.model:
        model = sources.materialised(sources.build(network.model, classes), shape)
    else:
        model = build(dataclasses.replace(network, filter="standard", plan=(), weights=None), shape, classes)
    if network.weights:
        sources.load_weights(model, Path(network.weights), new_head=True)
    if network.filter == "standard":
        return model
    model, changes = sources.converted(model, dict(network.plan) or network.filter)
    if not any(change.replacement for change in changes):
        raise BadInput(f"{network.filter} can replace no layer of {network.model}. `cnnbench model` says why.")
    return model


def original(source: str, classes: int | None, weights: Path | None, shape: Any) -> tuple[nn.Module, Any]:
    """A model with standard convolutions, and the shape of an image for it: the given one, or else its usual one."""
    if ":" in source:
        if (
            classes
            and is_file_reference(source)
            and not usercode.accepted(usercode.load_factory(source), {"num_classes": 0})
        ):
            raise BadInput(f"{source} takes no num_classes argument, so --classes cannot apply.")
        model = sources.build(source, classes)
        shape = shape or sources.usual_input(model)
        sources.materialised(model, shape)
    else:
        usual = published_size(PRESETS[source].dataset)
        shape = shape or usual.shape
        model = build(
            Network(source, "standard", *(USUAL_STACK if source == "stack" else ())), shape, classes or usual.classes
        )
    if weights is not None:
        sources.load_weights(model, weights)
    return model, shape


def skeleton(network: Network, shape: Shape, classes: int) -> nn.Module:
    """The model's shapes, with no memory behind them. Users' code may need real tensors, and gets them."""
    with torch.device("cpu" if network.is_converted else "meta"):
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
    if network.is_converted:
        return _executed_with_sums(model, shape)
    return model.macs if isinstance(model, lenet.LeNet) else sum(macs for _, macs, _ in layer_macs(model, shape))


def _executed_with_sums(model: nn.Module, shape: Shape) -> int:
    model, sums = on_stock_operators(model), []

    def record(comb: Any, inputs: Any, output: Tensor) -> None:
        sums.append(comb.in_channels * output[:, 0].numel() if comb.in_channels > comb.groups else 0)

    for module in model.modules():
        if isinstance(module, CombConv2d):
            module.register_forward_hook(record)
    return executed_macs(lambda: model(torch.zeros(1, *shape)))[0] + sum(sums)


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
