"""What `convert` and `fuse` share: copying a model, swapping its modules, and saying what was done."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize


class Change(NamedTuple):
    """What became of one convolution."""

    layer: str  # its name in the model
    replacement: str | None  # a filter's name, or None if it was left alone
    reason: str

    def __str__(self) -> str:
        return f"{self.layer or 'the model'}: {self.replacement or 'left alone'}; {self.reason}"


Report = Callable[[Change], object]


def copy_of(model: nn.Module) -> nn.Module:
    # `weight_norm` and pruning leave computed tensors on a module, which `deepcopy` refuses.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed)


def swap(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Replace modules under every name that they have, so that a shared one stays shared."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is not None and child in replacements:
                parent._modules[name] = replacements[child]
    return replacements.get(model, model)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def owners(model: nn.Module) -> dict[Tensor, list[nn.Module]]:
    """The modules that hold each parameter. More than one means that it is tied."""
    found: dict[Tensor, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            found[parameter].append(module)
    return found


def irregularity(module: nn.Module, plain: type) -> str | None:
    """Why a module may compute something else than its class says."""
    if parametrize.is_parametrized(module):
        return "its weight is parametrised"
    if type(module) is not plain or "forward" in vars(module):
        return f"it is a {type(module).__name__}, which may compute something else than {plain.__name__}"
    return "it has hooks" if has_hooks(module) else None
