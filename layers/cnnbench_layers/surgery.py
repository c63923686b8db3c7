"""What `convert` and `fuse` share: copying a model, swapping its modules, and saying what was done."""

import copy
import functools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any, NamedTuple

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
    duplicate = copy.deepcopy(model, computed)
    # `deepcopy` shares functions, so a lambda on the copy would still call the original's layers.
    _redirect(duplicate, dict(zip(model.modules(), duplicate.modules(), strict=True)))
    return duplicate


def swap(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Replace modules wherever the model holds them, so that a shared one stays shared."""
    _redirect(model, replacements)
    return replacements.get(model, model)


def _redirect(model: nn.Module, targets: Mapping[nn.Module, nn.Module]) -> None:
    def redirected(value: Any, depth: int) -> Any:
        """The same object, unless it holds one of the targets."""
        if isinstance(value, nn.Module):
            return targets.get(value, value)
        if depth == 0:
            return value
        rebuild: Callable[[list[Any]], Any]
        if type(value) in (list, tuple, dict, OrderedDict):
            old = list(value.values() if isinstance(value, dict) else value)
            rebuild = (
                (lambda new: type(value)(zip(value, new, strict=True))) if isinstance(value, dict) else type(value)
            )
        elif isinstance(value, FunctionType) and value.__closure__:
            old, rebuild = [cell.cell_contents for cell in value.__closure__], functools.partial(_closed_over, value)
        else:
            return value
        new = [redirected(part, depth - 1) for part in old]
        return value if all(map(operator.is_, old, new)) else rebuild(new)

    for module in list(model.modules()):
        vars(module).update({name: redirected(value, 3) for name, value in vars(module).items()})


def _closed_over(function: FunctionType, values: list[Any]) -> FunctionType:
    cells = tuple(map(CellType, values))
    duplicate = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    return duplicate


INSPECTED = "the model's forward also reads its attributes"


def is_inspected(model: nn.Module, name: str) -> bool:
    """Whether an enclosing forward mentions both this module and one of its attributes, such as `stride`."""
    module, path = model.get_submodule(name), name.split(".")
    attributes = {*vars(module), *module._parameters, *module._buffers} - set(vars(nn.Module()))
    for depth in range(len(path)):
        code = getattr(model.get_submodule(".".join(path[:depth])).forward, "__code__", None)
        if code and path[depth] in code.co_names and attributes & set(code.co_names):
            return True
    return False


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
