"""Where a model convolves: each layer at each input size that it really gets."""

from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor, nn

from cnnbench.records import Conv, Workload
from cnnbench.study.steps import ModelStep


class Site(NamedTuple):
    layer: str
    workload: Workload
    macs: int  # of one call, in this pass


def find_sites(step: ModelStep) -> Counter[Site]:
    """With the number of calls at each, in the order of execution."""
    sites: Counter[Site] = Counter()
    names = {module: name for name, module in step.model.named_modules() if isinstance(module, nn.Conv2d)}
    training = step.pass_name == "train"

    def record(conv: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor], output: Tensor) -> None:
        x = (*arguments, *keywords.values())[0]
        padding = (0, 0) if conv.padding == "valid" else conv.padding
        geometry = conv.kernel_size, conv.stride, padding, conv.dilation, conv.groups, conv.bias is not None
        batch, size = x.shape[:-3].numel(), (x.shape[-2], x.shape[-1])
        input_grad = x.requires_grad or not training
        work = Workload(
            Conv(conv.in_channels, conv.out_channels, *geometry), batch, size, conv.kernel_size[0], input_grad
        )
        sites[
            Site(names[conv], work, output.numel() * conv.weight[0].numel() * (2 + input_grad if training else 1))
        ] += 1

    hooks = [conv.register_forward_hook(record, with_kwargs=True) for conv in names]
    step()
    for hook in hooks:
        hook.remove()
    return sites
