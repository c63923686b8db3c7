"""Mamalet and Garcia's filters."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from cnnbench_layers import (
    FusedConvPool2d,
    FusedSeparableConv2d,
    SpatialSeparableConv2d,
    Subsampling2d,
    UnsupportedCall,
)
from cnnbench_layers.geometry import ConvSpec
from comb_checks import FORMATS, Operators, assert_matches_reference, pairs

KINDS = [FusedConvPool2d, SpatialSeparableConv2d, FusedSeparableConv2d]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("impl", ["torch", "numba"])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(data=st.data())
def test_matches_reference_and_the_replaced_layers_shape(kind, impl, data):
    groups, padding = data.draw(st.integers(1, 3)), data.draw(pairs(0, 3) | st.sampled_from(["same", "valid"]))
    sizes = (*(groups * count for count in data.draw(pairs(1, 4))), data.draw(pairs(1, 5)))
    options = {"padding": padding, "groups": groups, "bias": data.draw(st.booleans())}
    if kind is SpatialSeparableConv2d:
        options |= {"stride": 1 if padding == "same" else data.draw(pairs(1, 3)), "dilation": data.draw(pairs(1, 2))}
    order = {} if kind is FusedConvPool2d else {"order": data.draw(st.sampled_from(["hv", "vh"]))}
    module, replaced = kind(*sizes, **options, **order, impl=impl), nn.Conv2d(*sizes, **options)
    x = torch.randn(2, sizes[0], *data.draw(pairs(2, 12))).contiguous(memory_format=data.draw(st.sampled_from(FORMATS)))
    assume(all(axis.output(size) > 0 for axis, size in zip(module.axes, x.shape[2:], strict=True)))
    assert_matches_reference(module, x)
    expected = replaced(x) if kind is SpatialSeparableConv2d else F.avg_pool2d(replaced(x), 2)
    assert module(x).shape == expected.shape


@pytest.mark.parametrize("order", ["hv", "vh"])
def test_separable_is_a_rank_one_kernel_on_the_padded_input(order):
    module, x = SpatialSeparableConv2d(3, 4, 5, padding=2, order=order, impl="reference"), torch.randn(2, 3, 7, 8)
    assert module.first_weight.shape[2:] == ((1, 5) if order == "hv" else (5, 1))
    bias = module.first_bias * module.second_weight.sum((1, 2, 3)) + module.second_bias
    torch.testing.assert_close(module(x), F.conv2d(x, module.first_weight * module.second_weight, bias, padding=2))


def test_odd_sizes_round_down():
    x = torch.randn(1, 1, 33, 33)
    assert FusedConvPool2d(1, 2, 5)(x).shape[2:] == FusedSeparableConv2d(1, 2, 5)(x).shape[2:] == (14, 14)


def test_subsampling():
    module = Subsampling2d(2)
    module.load_state_dict({"weight": torch.tensor([2.0, -1.0]), "bias": torch.tensor([0.5, 3.0])})
    assert module(torch.arange(18.0).view(1, 2, 3, 3)).flatten().tolist() == [4.5, -8.0]
    assert_matches_reference(module, torch.randn(2, 2, 7, 6))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("impl", ["auto", "reference"])
def test_unbatched_and_empty_inputs(kind, impl):
    module, x = kind(2, 4, 3, impl=impl), torch.randn(2, 2, 8, 8)
    torch.testing.assert_close(module(x[0]), module(x)[0])
    assert module(x[:0]).shape == module(x)[:0].shape


@pytest.mark.parametrize("kind", KINDS)
def test_auto_takes_the_kernels_where_they_serve_and_a_named_kernel_refuses_the_rest(kind):
    module, x = kind(2, 4, 3), torch.randn(1, 2, 8, 8)
    with Operators() as ran:
        module(x)
    assert module.implementation(x) == "numba" and "aten::convolution" not in ran.names
    assert module.double().implementation(x.double()) == "torch"
    module.impl = "numba"
    with pytest.raises(UnsupportedCall, match="float32"):
        module(x.double())


@pytest.mark.parametrize("kind", KINDS[:2])
def test_any_subset_of_gradients(kind):
    module, x = kind(3, 20, 3, padding=1), torch.randn(2, 3, 8, 8)
    leaves = [x.requires_grad_(), *module.parameters()]
    expected = torch.autograd.grad(module(x).square().sum(), leaves)
    for wanted, gradient in zip(leaves, expected, strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        torch.testing.assert_close(torch.autograd.grad(module(x).square().sum(), wanted)[0], gradient)


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("cout", [1, 4, 40])
def test_the_operators_agree_with_their_fakes(memory_format, cout):
    x = torch.randn(4, 3, 20, 9).contiguous(memory_format=memory_format).requires_grad_()
    fused, separable = FusedConvPool2d(3, cout, 3), SpatialSeparableConv2d(3, cout, 3, padding=1)
    torch.library.opcheck(torch.ops.cnnbench.conv2d, (*fused.operands(x), ConvSpec(*fused.axes, 1).flatten(), "numba"))
    axes = [*separable.axes[0], *separable.axes[1]]
    torch.library.opcheck(torch.ops.cnnbench.separable_passes, (*separable.operands(x), axes, "hv", True))
