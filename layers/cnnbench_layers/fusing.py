"""`fuse`: convolutions and the 2x2 means after them, folded into one exactly."""

import copy
import math

import torch
from torch import nn

from cnnbench_layers.conversions import fuse_separable_subsampling, fuse_subsampling, fused_kernel_size
from cnnbench_layers.dataflow import NOT_REMOVABLE, Chain, DataFlow, Step
from cnnbench_layers.layout import result_format
from cnnbench_layers.separable import SpatialSeparableConv2d
from cnnbench_layers.subsampling import Subsampling2d
from cnnbench_layers.surgery import Change, Report, copy_of, irregularity, owners, swap


def fuse(model: nn.Module, *, report: Report | None = None) -> nn.Module:
    """A copy that computes the same function, with each convolution folded into the 2x2 mean that it feeds.

    A BatchNorm in evaluation mode between the two is folded in as well. Whatever cannot be kept exactly is
    left alone. `report` is called with a `Change` for every convolution; `print` will do.
    """
    model = copy_of(model)
    flow, tied = DataFlow(model), {m for holders in owners(model).values() if len(holders) > 1 for m in holders}
    convolutions = {n: m for n, m in model.named_modules() if isinstance(m, nn.Conv2d | SpatialSeparableConv2d)}
    found = {
        name: "its weights are tied to another layer's" if module in tied else _chain(name, module, flow)
        for name, module in convolutions.items()
    }
    chains = flow.removable([chain for chain in found.values() if isinstance(chain, Chain)], whole=True)
    replacements = {convolutions[chain.conv]: _folded(convolutions[chain.conv], chain) for chain in chains}
    for name, chain in found.items() if report else ():
        assert report is not None
        if chain in chains:
            kind = "cs" if isinstance(convolutions[name], nn.Conv2d) else f"cs-sep-{convolutions[name].order}"
            report(Change(name, kind, "it computes the same function"))
        else:
            report(Change(name, None, chain if isinstance(chain, str) else NOT_REMOVABLE))
    return swap(flow.remove(chains, whole=True), replacements)  # type: ignore[arg-type]


def _is_affine(step: Step) -> bool:
    module = step.module
    if type(module) is nn.BatchNorm2d:
        return not module.training and module.running_mean is not None
    return type(module) is nn.Identity


def _chain(name: str, conv: nn.Conv2d | SpatialSeparableConv2d, flow: DataFlow) -> Chain | str:
    if reason := irregularity(conv, nn.Conv2d if isinstance(conv, nn.Conv2d) else SpatialSeparableConv2d):
        return reason
    chain = flow.chain(name, lambda step: _is_affine(step) or type(step.module) is nn.BatchNorm2d)
    if isinstance(chain, str):
        return chain
    if chain.kind != "mean":
        return "a max-pool is not linear"
    if not all(map(_is_affine, chain.between)):
        return "its BatchNorm uses batch statistics; call model.eval() first"
    if isinstance(conv, nn.Conv2d) and math.prod(fused_kernel_size(conv)) > 4 * math.prod(conv.kernel_size):
        return "the fused kernel would cost more than the pair"
    try:
        _folded(conv, chain)
    except ValueError as error:
        return str(error)
    return chain


@torch.no_grad()
def _folded(conv: nn.Conv2d | SpatialSeparableConv2d, chain: Chain) -> nn.Module:
    """Everything after the convolution is one scale and shift per map, which is a subsampling layer."""
    weight = next(conv.parameters())
    wide = torch.promote_types(weight.dtype, torch.float32)
    tail = Subsampling2d(conv.out_channels, device=weight.device, dtype=wide)
    for module in (step.module for step in chain.steps(whole=True)):
        if isinstance(module, nn.BatchNorm2d):
            assert module.running_mean is not None and module.running_var is not None
            spread = (module.running_var.to(wide) + module.eps).sqrt()
            tail.bias.sub_(module.running_mean).div_(spread)
            tail.weight.div_(spread)
        if isinstance(module, nn.BatchNorm2d | Subsampling2d) and module.weight is not None:
            tail.bias.mul_(module.weight).add_(0 if module.bias is None else module.bias)
            tail.weight.mul_(module.weight)
    exact = copy.deepcopy(conv).to(wide)
    fused = fuse_subsampling(exact, tail) if isinstance(exact, nn.Conv2d) else fuse_separable_subsampling(exact, tail)
    for name, parameter in fused.named_parameters():
        origin = getattr(conv, name)
        parameter.requires_grad_((weight if origin is None else origin).requires_grad)
    return fused.to(weight.dtype, memory_format=result_format(weight, weight))  # type: ignore[call-overload]
