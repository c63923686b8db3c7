"""Every filter: how to build it, what it costs, what it is compared with and what its paper claims."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from cnnbench import claims, costs
from cnnbench.errors import BadInput
from cnnbench.operands import LAYOUTS
from cnnbench.records import Claim, Conv, Pass, Workload
from cnnbench_layers import (
    CombBlock,
    CombConv2d,
    DepthwisePointwiseConv2d,
    FusedConvPool2d,
    FusedSeparableConv2d,
    SpatialSeparableConv2d,
    StridedConv2d,
)
from cnnbench_layers.starting_points import ALIASES


@dataclass(frozen=True)
class Baseline:
    name: str
    build: Callable[[Conv], nn.Module]
    cost: Callable[[Workload], costs.Cost]


@dataclass(frozen=True)
class Filter:
    name: str
    description: str
    build: Callable[[Conv, str], nn.Module]  # from the replaced convolution and an impl
    cost: Callable[[Workload], costs.Cost]
    claim: Callable[[Workload, Pass], Claim | None]
    impls: tuple[str, ...]
    pools: bool = False  # it also stands for the 2x2 mean after the convolution
    # For a filter that needs its own ReLU and BatchNorm. It takes the convolution and "pre" or "post".
    block: Callable[[Conv, str], nn.Module] | None = None
    has_reference: bool = True  # a user's module has none
    layouts: tuple[str, ...] = tuple(LAYOUTS)

    @property
    def baseline(self) -> Baseline:
        return CONV_THEN_POOL if self.pools else CONV

    def misfit(self, conv: Conv) -> str | None:
        """Why this filter cannot replace that convolution."""
        if self.pools and (conv.stride != (1, 1) or conv.dilation != (1, 1)):
            return f"{self.name} is defined only for stride 1 and dilation 1"
        return None


def _sizes(conv: Conv) -> tuple[int, int, tuple[int, int]]:
    return conv.cin, conv.cout, conv.kernel


def _options(conv: Conv, *more: str) -> dict[str, Any]:
    return {name: getattr(conv, name) for name in ("padding", "groups", "bias", *more)}


def _standard(conv: Conv, impl: str = "torch") -> nn.Module:
    return nn.Conv2d(*_sizes(conv), **_options(conv, "stride", "dilation"))


_COMB_OPTIONS = ("stride", "dilation", "interleave", "phase", "uniform")


def _comb(conv: Conv, impl: str) -> nn.Module:
    return CombConv2d(*_sizes(conv), impl=impl, **_options(conv, *_COMB_OPTIONS))


def _comb_block(conv: Conv, norm: str) -> nn.Module:
    return CombBlock(*_sizes(conv), norm=norm, **_options(conv, *_COMB_OPTIONS))


def _fused(conv: Conv, impl: str) -> nn.Module:
    return FusedConvPool2d(*_sizes(conv), impl=impl, **_options(conv))


def _separable(conv: Conv, impl: str, order: str, pools: bool) -> nn.Module:
    if pools:
        return FusedSeparableConv2d(*_sizes(conv), order=order, impl=impl, **_options(conv))
    return SpatialSeparableConv2d(*_sizes(conv), order=order, impl=impl, **_options(conv, "stride", "dilation"))


def _separable_entry(name: str, description: str, order: str, pools: bool) -> Filter:
    build, cost = (partial(function, order=order, pools=pools) for function in (_separable, costs.separable))
    impls = ("reference", "torch", "numba", "triton")
    return Filter(name, description, build, cost, claims.TABLE1[name].claim, impls, pools)  # type: ignore[arg-type]


CONV = Baseline("conv", _standard, costs.standard)
CONV_THEN_POOL = Baseline(
    "conv+pool", lambda conv: nn.Sequential(_standard(conv), nn.AvgPool2d(2)), costs.standard_then_pool
)

FILTERS = {
    entry.name: entry
    for entry in (
        Filter(
            "standard",
            "nn.Conv2d against a copy of itself: the noise floor",
            _standard,
            costs.standard,
            claims.none,
            ("torch",),
        ),
        Filter(
            "comb",
            "Convolves a checkerboard of outputs; the rest are sums over the input channels",
            _comb,
            costs.comb,
            claims.comb,
            ("reference", "torch", "numba", "triton"),
            block=_comb_block,
        ),
        Filter(
            "cs",
            "Convolution fused with its 2x2 mean: one (K+1)x(K+1) kernel, stride 2",
            _fused,
            costs.fused,
            claims.TABLE1["cs"].claim,
            ("reference", "torch", "numba"),
            pools=True,
        ),
        _separable_entry("sep-hv", "Separable: 1xK across channels, then Kx1 depthwise", "hv", pools=False),
        _separable_entry("sep-vh", "Separable: Kx1 across channels, then 1xK depthwise", "vh", pools=False),
        _separable_entry("cs-sep-hv", "sep-hv with length K+1 and stride 2 in each pass", "hv", pools=True),
        _separable_entry("cs-sep-vh", "sep-vh with length K+1 and stride 2 in each pass", "vh", pools=True),
        Filter(
            "dw-pw",
            "An everyday rival: depthwise KxK, then 1x1 across channels",
            lambda conv, impl: DepthwisePointwiseConv2d(
                *_sizes(conv), impl=impl, **_options(conv, "stride", "dilation")
            ),
            costs.depthwise_pointwise,
            claims.none,
            ("reference", "torch"),
        ),
        Filter(
            "strided",
            "An everyday rival: KxK with stride 2, and no pooling",
            lambda conv, impl: StridedConv2d(*_sizes(conv), impl=impl, **_options(conv)),
            costs.strided,
            claims.none,
            ("reference", "torch"),
            pools=True,
        ),
    )
}


def select(names: Sequence[str], everything: Iterable[str] = FILTERS) -> list[Filter]:
    """Filters by name or alias, each once. `all` stands for `everything`."""
    chosen: dict[str, Filter] = {}
    for given in names:
        for name in everything if given == "all" else [ALIASES.get(given, given)]:
            if name not in FILTERS:
                raise BadInput(f"Unknown filter {given!r}. Choose from {', '.join([*FILTERS, *ALIASES])} or all.")
            chosen[name] = FILTERS[name]
    return list(chosen.values())
