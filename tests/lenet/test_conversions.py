from typing import Any

import pytest
import torch
from torch import nn

from cnnbench_layers import FusedConvPool2d, FusedSeparableConv2d, SpatialSeparableConv2d, Subsampling2d
from cnnbench_layers.conversions import (
    expand_fused_separable,
    expand_separable,
    fuse_separable_subsampling,
    fuse_subsampling,
)
from lenet.agreement import perturbed

any_options = pytest.mark.parametrize(
    "options", [{}, {"padding": (2, 1), "groups": 2}, {"padding": "same", "bias": False}]
)
any_order = pytest.mark.parametrize("order", ["hv", "vh"])
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def build(kind: Any, **options: Any) -> Any:
    return kind(4, 6, (3, 4), dtype=torch.float64, **options)


def subsampling() -> Subsampling2d:
    return perturbed(Subsampling2d(6, dtype=torch.float64))


def assert_replaces(new: nn.Module, kind: type, *old: nn.Module) -> None:
    assert type(new) is kind
    original, x = nn.Sequential(*old), torch.randn(2, 4, 11, 14, dtype=torch.float64)
    torch.testing.assert_close(new(x), original(x), rtol=0, atol=1e-12)
    assert all(p.requires_grad and p.is_leaf for p in new.parameters())
    assert {p.data_ptr() for p in new.parameters()}.isdisjoint(p.data_ptr() for p in original.parameters())


@any_options
def test_standard_and_subsampling_to_cs(options: dict[str, Any]) -> None:
    pair = build(nn.Conv2d, **options), subsampling()
    assert_replaces(fuse_subsampling(*pair), FusedConvPool2d, *pair)


@any_order
@any_options
def test_sep_and_subsampling_to_cs_sep(options: dict[str, Any], order: str) -> None:
    pair = build(SpatialSeparableConv2d, order=order, **options), subsampling()
    assert_replaces(fuse_separable_subsampling(*pair), FusedSeparableConv2d, *pair)


@any_order
@any_options
def test_sep_to_standard(options: dict[str, Any], order: str) -> None:
    stride = 1 if options.get("padding") == "same" else (2, 3)
    layer = build(SpatialSeparableConv2d, order=order, stride=stride, dilation=(2, 1), **options)
    assert_replaces(expand_separable(layer), nn.Conv2d, layer)


@any_order
@any_options
def test_cs_sep_to_cs(options: dict[str, Any], order: str) -> None:
    layer = build(FusedSeparableConv2d, order=order, **options)
    assert_replaces(expand_fused_separable(layer), FusedConvPool2d, layer)


@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": 2}, {"padding": 1, "padding_mode": "reflect"}])
def test_other_geometry_fuses_to_a_plain_convolution(options: dict[str, Any]) -> None:
    conv, pool = build(nn.Conv2d, **options), subsampling()
    assert_replaces(fuse_subsampling(conv, pool), nn.Conv2d, nn.Sequential(conv, pool))


def test_inexact_conversions_are_refused() -> None:
    with pytest.raises(ValueError, match="stride 1 and dilation 1"):
        fuse_separable_subsampling(build(FusedSeparableConv2d), subsampling())
    with pytest.raises(ValueError, match="uneven padding"):
        fuse_subsampling(nn.Conv2d(4, 6, 2, padding="same", padding_mode="reflect"), subsampling())
    with pytest.raises(ValueError, match="6 maps"):
        fuse_subsampling(build(nn.Conv2d), Subsampling2d(1))
    with pytest.raises(ValueError, match="use expand_fused_separable"):
        expand_separable(build(FusedSeparableConv2d))
    with pytest.raises(ValueError, match="use expand_separable"):
        expand_fused_separable(build(SpatialSeparableConv2d))
