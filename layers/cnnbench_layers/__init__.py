"""Comb, fused and separable convolutions as PyTorch layers."""

from cnnbench_layers.choice import UnsupportedCall
from cnnbench_layers.comb import CombConv2d
from cnnbench_layers.comb_block import CombBlock
from cnnbench_layers.fused import FusedConvPool2d
from cnnbench_layers.separable import FusedSeparableConv2d, SpatialSeparableConv2d
from cnnbench_layers.subsampling import Subsampling2d

__all__ = [
    "CombBlock",
    "CombConv2d",
    "FusedConvPool2d",
    "FusedSeparableConv2d",
    "SpatialSeparableConv2d",
    "Subsampling2d",
    "UnsupportedCall",
]
