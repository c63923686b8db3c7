"""Comb, fused and separable convolutions as PyTorch layers, and functions that put them into a model."""

from cnnbench_layers.choice import UnsupportedCall
from cnnbench_layers.comb import CombConv2d
from cnnbench_layers.comb_block import CombBlock
from cnnbench_layers.conversions import (
    expand_fused_separable,
    expand_separable,
    fuse_separable_subsampling,
    fuse_subsampling,
)
from cnnbench_layers.converting import NeedsTraining, convert
from cnnbench_layers.fused import FusedConvPool2d
from cnnbench_layers.fusing import fuse
from cnnbench_layers.rivals import DepthwisePointwiseConv2d, StridedConv2d
from cnnbench_layers.separable import FusedSeparableConv2d, SpatialSeparableConv2d
from cnnbench_layers.subsampling import Subsampling2d
from cnnbench_layers.surgery import Change
from cnnbench_layers.trial import choosing_for_graphs

__all__ = [
    "Change",
    "CombBlock",
    "CombConv2d",
    "DepthwisePointwiseConv2d",
    "FusedConvPool2d",
    "FusedSeparableConv2d",
    "NeedsTraining",
    "SpatialSeparableConv2d",
    "StridedConv2d",
    "Subsampling2d",
    "UnsupportedCall",
    "choosing_for_graphs",
    "convert",
    "expand_fused_separable",
    "expand_separable",
    "fuse",
    "fuse_separable_subsampling",
    "fuse_subsampling",
]
