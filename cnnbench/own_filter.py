"""A user's module as a filter, measured like the built-in ones."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from cnnbench import costs, usercode
from cnnbench.errors import BadInput
from cnnbench.filters import Filter
from cnnbench.measure.counting import executed_macs
from cnnbench.operands import LAYOUTS, LayerCall, random_call
from cnnbench.records import USERS_CLAIM, Claim, Conv, Pass, Settings, Workload


@dataclass(frozen=True)
class _ExecutedCost(costs.Cost):
    """With no definition to count from, a module costs what it executes."""

    by_pass: dict[Pass, int] = dataclasses.field(default_factory=dict)

    def macs(self, work: Workload, pass_name: Pass) -> int:
        return self.by_pass[pass_name]


def _build(reference: str, conv: Conv) -> nn.Module:
    """Called as `nn.Conv2d` would be, with square sizes as plain numbers."""
    axes = costs.axes_of(conv)
    even = all(axis.before == axis.after for axis in axes)
    pairs = {"padding": tuple(axis.before for axis in axes), "stride": conv.stride, "dilation": conv.dilation}
    kernel, *values = (pair[0] if pair[0] == pair[1] else pair for pair in (conv.kernel, *pairs.values()))
    offered = dict(zip(pairs, values, strict=True)) | {"groups": conv.groups, "bias": conv.bias}
    taken = usercode.accepted(usercode.load_factory(reference), offered | ({} if even else {"padding": "same"}))
    for name in ("stride", "dilation", "groups"):
        if name not in taken and offered[name] != 1:
            raise BadInput(f"{reference} takes no {name} argument, so it cannot be measured with --{name}.")
    return usercode.build_module(reference, conv.cin, conv.cout, kernel, **taken)


def own_filter(reference: str, claimed: float | None, work: Workload, settings: Settings, passes: list[Pass]) -> Filter:
    """Runs the module once, to learn what it replaces and what it costs."""
    device, full = torch.device(settings.device), costs.output_size(costs.axes_of(work.conv), work.size)
    halved = full[0] // 2, full[1] // 2
    with usercode.explained(f"Running {reference}", "It must take one tensor, and leave that tensor unchanged."):
        call = random_call(_build(reference, work.conv), work, full, "forward", device, settings.dtype)
        (y,) = call()
        shapes = [(work.batch, work.conv.cout, *size) for size in (full, halved)]
        if not isinstance(y, Tensor) or y.shape not in shapes:
            raise BadInput(
                f"{reference} returns {tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__}. The standard "
                f"layer gives {shapes[0]}, or {shapes[1]} with a 2x2 pooling. Check --padding and --stride."
            )
        size = (y.shape[2], y.shape[3])
        calls = {
            name: random_call(_build(reference, work.conv), work, size, name, device, settings.dtype) for name in passes
        }
        macs = {name: executed_macs(each)[0] for name, each in calls.items()}
    cost = _ExecutedCost(0, math.prod(y.shape[1:]), by_pass=macs)
    claim = None if claimed is None else Claim(claimed, f"{claimed:g}", USERS_CLAIM)
    return Filter(
        Path(reference).name,
        reference,
        lambda conv, impl: _build(reference, conv),
        lambda work: cost,
        lambda work, pass_name: claim,
        impls=("torch",),
        pools=size != full,
        has_reference=False,
        layouts=tuple(layout for layout in LAYOUTS if all(_runs(each, layout) for each in calls.values())),
    )


def _runs(call: LayerCall, layout: str) -> bool:
    try:
        call.copy(layout)()
    except RuntimeError:  # `view` on a channels-last tensor, say
        return False
    return True
