"""`convert`: a model with other filters in place of its convolutions."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cnnbench_layers.comb import CombConv2d
from cnnbench_layers.dataflow import NOT_REMOVABLE, Chain, DataFlow, Step
from cnnbench_layers.geometry import check_choice
from cnnbench_layers.plans import read_plan
from cnnbench_layers.starting_points import ALIASES, STARTING_POINTS, Derived, replacement_for
from cnnbench_layers.surgery import INSPECTED, Change, Report, copy_of, irregularity, is_inspected, owners, swap

Plan = str | os.PathLike[str] | Mapping[str, str]
Selection = str | Iterable[str] | Callable[[str, nn.Conv2d], bool]

# What works on a map of any size, and so may stay between a filter that subsamples and the pooling it replaces.
_ELEMENTWISE_MODULES = (
    *(nn.BatchNorm2d, nn.GroupNorm, nn.Identity, nn.Dropout, nn.Dropout2d),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Tanh, nn.Sigmoid),
)
_ELEMENTWISE_CALLS = {
    *(torch.relu, torch.tanh, torch.sigmoid, "relu", "relu_", "tanh", "sigmoid"),
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.gelu, F.silu, F.dropout, F.dropout2d),
}


class NeedsTraining(UserWarning):
    """A converted model computes another function than the original."""


def convert(
    model: nn.Module, filter: Plan, *, layers: Selection | None = None, report: Report | None = None
) -> nn.Module:
    """A copy with other filters. It computes another function, so it needs training.

    `filter` is a filter's name, a plan file from `cnnbench model`, or a mapping from layer names to filters.
    `layers` narrows the choice: names, patterns such as "features.*", or a function of name and convolution.
    By default 1x1 convolutions are left alone. `report` is called with a `Change` for every convolution.
    """
    model = copy_of(model)
    convolutions = {name: module for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}
    wanted, reasons = _choose(model, convolutions, filter, layers)
    reasons |= {name: reason for name in wanted if (reason := _obstacle(model, name, wanted[name]))}
    flow, chains = _poolings(
        model, [n for n in wanted if n not in reasons and STARTING_POINTS[wanted[n]].pools], reasons
    )
    holders = owners(model)
    while True:  # leaving one layer alone can strand a layer that is tied to it, or that shares its pooling
        chosen = {convolutions[name]: wanted[name] for name in wanted if name not in reasons}
        chains = [chain for chain in chains if chain.conv not in reasons]
        removable = flow.removable(chains, whole=False) if flow else []
        stranded = {chain.conv: NOT_REMOVABLE for chain in chains if chain not in removable}
        for name, conv in convolutions.items():
            if conv in chosen and _breaks_a_tie(conv, chosen, holders):
                stranded[name] = "its weight is tied to a layer that does not change with it"
        if not stranded:
            break
        reasons |= stranded

    replacements = _replacements(model, chosen)
    for name in convolutions if report else ():
        assert report is not None
        if name in reasons:
            report(Change(name, None, reasons[name]))
        else:
            report(Change(name, wanted[name], f"it starts from {STARTING_POINTS[wanted[name]].description}"))
    if replacements:
        count = f"{len(replacements)} of {len(convolutions)}"
        warnings.warn(f"{count} convolutions were replaced; the model needs training", NeedsTraining, stacklevel=2)
    else:
        warnings.warn("no convolution was replaced; pass report=print to see why", stacklevel=2)
    return swap(flow.remove(chains, whole=False) if flow else model, replacements)


def _choose(
    model: nn.Module, convolutions: dict[str, nn.Conv2d], plan: Plan, layers: Selection | None
) -> tuple[dict[str, str], dict[str, str]]:
    """The filter for each chosen layer, and the reason for each other one."""
    own_name = {module: name for name, module in convolutions.items()}
    # A shared layer answers to any of its names.
    names = {name: own_name[m] for name, m in model.named_modules(remove_duplicate=False) if m in own_name}
    reasons = dict.fromkeys(convolutions, "it was not chosen")
    if isinstance(plan, str) and (plan in STARTING_POINTS or plan in ALIASES or "." not in plan):
        check_choice("filter", plan, [*STARTING_POINTS, *ALIASES])
        wanted = dict.fromkeys(convolutions, plan)
        if layers is None:
            reasons = {name: "it is 1x1" for name, conv in convolutions.items() if conv.kernel_size == (1, 1)}
            wanted = {name: plan for name in wanted if name not in reasons}
    else:
        planned = plan if isinstance(plan, Mapping) else read_plan(plan)
        for name, choice in planned.items():
            check_choice("filter", choice, [*STARTING_POINTS, *ALIASES])
            if name not in names:
                raise ValueError(f"the plan names {name!r}, which is not a convolution of this model")
        wanted = {names[name]: choice for name, choice in planned.items()}
    selected = set(convolutions) if layers is None else _selected(layers, names, convolutions)
    wanted = {
        name: ALIASES.get(wanted[name], wanted[name]) for name in convolutions if name in wanted and name in selected
    }
    return wanted, {name: reasons[name] for name in convolutions if name not in wanted}


def _selected(layers: Selection, names: dict[str, str], convolutions: dict[str, nn.Conv2d]) -> set[str]:
    if callable(layers):
        return {name for name, conv in convolutions.items() if layers(name, conv)}
    selected = set()
    for pattern in [layers] if isinstance(layers, str) else layers:
        matches = {own for name, own in names.items() if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")}
        if not matches:
            raise ValueError(f"{pattern!r} matches no convolution of this model")
        selected |= matches
    return selected


def _obstacle(model: nn.Module, name: str, filter: str) -> str | None:
    conv: Any = model.get_submodule(name)
    if reason := irregularity(conv, nn.Conv2d):
        return reason
    if filter != "comb" and is_inspected(model, name):  # comb has a convolution's attributes
        return INSPECTED
    if next(conv.buffers(), None) is not None or any(map(nn.parameter.is_lazy, conv.parameters())):
        return "it has buffers of its own, or no weights yet"
    if conv.padding_mode != "zeros":
        return f"it pads by {conv.padding_mode}, not with zeros"
    if STARTING_POINTS[filter].pools and conv.stride + conv.dilation != (1, 1, 1, 1):
        return f"{filter} needs stride 1 and dilation 1"
    return None


def _is_elementwise(step: Step) -> bool:
    return step.target in _ELEMENTWISE_CALLS if step.module is None else isinstance(step.module, _ELEMENTWISE_MODULES)


def _poolings(model: nn.Module, names: list[str], reasons: dict[str, str]) -> tuple[DataFlow | None, list[Chain]]:
    """The poolings that these layers take over. A layer that has none gets a reason."""
    if not names:
        return None, []
    flow = DataFlow(model)
    found = {name: flow.chain(name, _is_elementwise) for name in names}
    reasons |= {name: chain for name, chain in found.items() if isinstance(chain, str)}
    return flow, [chain for chain in found.values() if isinstance(chain, Chain)]


def _breaks_a_tie(conv: nn.Conv2d, chosen: Mapping[nn.Conv2d, str], holders: dict[Tensor, list[nn.Module]]) -> bool:
    if STARTING_POINTS[chosen[conv]].weights is None:
        return False
    return any(not isinstance(other, nn.Conv2d) or chosen.get(other) != chosen[conv] for other in holders[conv.weight])


def _replacements(model: nn.Module, chosen: Mapping[nn.Conv2d, str]) -> dict[nn.Module, nn.Module]:
    derived: Derived = {}
    replacements: dict[nn.Module, nn.Module] = {c: replacement_for(c, name, derived) for c, name in chosen.items()}
    phase = 0
    for module in model.modules():  # comb layers that were there already keep their phase, and set the next
        if isinstance(layer := replacements.get(module, module), CombConv2d):
            layer.phase = layer.phase if layer is module else phase
            phase = 1 - layer.phase
    return replacements
