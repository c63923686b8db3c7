"""The depthwise kernel on layers that take many patches, of many kinds."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cnnbench_layers import CombConv2d, SpatialSeparableConv2d, eager
from cnnbench_layers.kernels.numba import convolution, depthwise
from cnnbench_layers.kernels.numba.depthwise import plans, segments
from comb_checks import assert_matches_reference, comb_calls, outputs_and_gradients, pairs


def forget():
    plans.plan.cache_clear()
    eager.prepared.cache_clear()


@pytest.fixture(autouse=True)
def _only_this_family(monkeypatch):
    monkeypatch.setattr(convolution, "family_for", lambda *_: depthwise)
    for name in ("CACHED", "CACHED_BACKWARD"):
        monkeypatch.setattr(plans, name, 0)
    yield
    forget()


@settings(max_examples=60)
@given(
    call=comb_calls(),
    channels=st.sampled_from([3, 16, 21, 32, 70]),
    batch=st.sampled_from([1, 2, 6, 19, 20]),
    more=st.just((0, 0)) | pairs(0, 30),
    room=st.sampled_from([8, 40, 256]),
    team=st.sampled_from([1, 2, 5]),
    is_comb=st.booleans(),
)
def test_any_patches(call, channels, batch, more, room, team, is_comb):
    options, (_, _, height, width), _ = call
    options |= {"in_channels": channels, "out_channels": channels, "groups": channels}
    plain = {name: value for name, value in options.items() if name not in ("interleave", "phase", "uniform")}
    module = CombConv2d(**options) if is_comb else SpatialSeparableConv2d(**plain)
    forget()
    with mock.patch.object(segments, "STAGED_PIXELS", room), mock.patch.object(torch, "get_num_threads", lambda: team):
        assert_matches_reference(module, torch.randn(batch, channels, height + more[0], width + more[1]))


@pytest.mark.parametrize(("kernel", "dilation", "size"), [(7, 1, 40), (13, 1, 9), (31, 1, 33), (3, 12, 33), (3, 36, 5)])
def test_large_kernels_and_dilations(kernel, dilation, size):
    module = CombConv2d(33, 33, kernel, padding="same", dilation=dilation, groups=33, impl="numba")
    assert_matches_reference(module, torch.randn(2, 33, size, size))


@pytest.mark.parametrize("wanted", range(3))
def test_each_gradient_alone(wanted):
    module, x = CombConv2d(40, 40, 3, 2, 3, groups=40), torch.randn(3, 40, 21, 20)
    grad = torch.randn_like(module(x))
    expected = outputs_and_gradients(module, x, grad)[1 + wanted]
    leaf = (x, *module.requires_grad_(False).parameters())[wanted].requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(module(x), leaf, grad)[0], expected, rtol=1e-4, atol=1e-4)
