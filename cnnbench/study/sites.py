"""Where a model convolves: each layer at each input size that it really gets."""

import dataclasses
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor, nn

from cnnbench.records import Conv, Pass, Workload
from cnnbench.study.steps import ModelStep


class Site(NamedTuple):
    layer: str
    workload: Workload
    pass_name: Pass  # "forward" also in a training step, if no gradient comes back to this call
    macs: int  # of one call


def find_sites(step: ModelStep) -> Counter[Site]:
    """With the number of calls at each, in the order of execution."""
    sites: list[Site] = []
    names = {module: name for name, module in step.model.named_modules() if isinstance(module, nn.Conv2d)}

    def record(conv: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor], output: Tensor) -> None:
        x = (*arguments, *keywords.values())[0]
        padding = (0, 0) if conv.padding == "valid" else conv.padding
        geometry = conv.kernel_size, conv.stride, padding, conv.dilation, conv.groups, conv.bias is not None
        layer = Conv(conv.in_channels, conv.out_channels, *geometry)
        work = Workload(layer, x.shape[:-3].numel(), (x.shape[-2], x.shape[-1]), conv.kernel_size[0])
        index, macs, input_grad = len(sites), output.numel() * conv.weight[0].numel(), x.requires_grad
        sites.append(Site(names[conv], work, "forward", macs))

        def gradient_arrived(_: Tensor) -> None:
            trained = dataclasses.replace(work, input_grad=input_grad)
            sites[index] = Site(names[conv], trained, "train", (2 + input_grad) * macs)

        if output.requires_grad:
            output.register_hook(gradient_arrived)

    hooks = [conv.register_forward_hook(record, with_kwargs=True) for conv in names]
    step()
    for hook in hooks:
        hook.remove()
    return Counter(sites)
