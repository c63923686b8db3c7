"""Shared by the layer tests."""

import copy

import torch
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from cnnbench_layers import CombConv2d

FORMATS = (torch.contiguous_format, torch.channels_last)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func._schema.name)
        return func(*args, **(kwargs or {}))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def comb_calls(draw, wide=True):
    """(keyword arguments of CombConv2d, input shape, layouts of input, weight and gradient)."""
    groups = draw(st.sampled_from([1, 1, 2, 3, 19] if wide else [1, 2, 3]))
    counts = st.sampled_from([1, 2, 3, 5] + ([16, 17, 32, 70, 133] if wide and groups < 19 else []))
    stride = draw(st.just((1, 1)) | pairs(1, 3))
    options = {
        "in_channels": groups * draw(counts),
        "out_channels": groups * draw(counts),
        "kernel_size": draw(pairs(1, 5)),
        "stride": stride,
        "padding": draw(pairs(0, 4) | st.sampled_from(["valid", "same"] if stride == (1, 1) else ["valid"])),
        "dilation": draw(st.just((1, 1)) | pairs(1, 3)),
        "groups": groups,
        "bias": draw(st.booleans()),
        "interleave": draw(st.booleans()),
        "phase": draw(st.integers(0, 1)),
        "uniform": draw(st.sampled_from(["paper", "mean"])),
    }
    axes = CombConv2d(**options, device="meta").axes
    size = [max(1, axis.span - axis.before - axis.after) + draw(st.integers(0, 9 if wide else 4)) for axis in axes]
    layouts = draw(st.tuples(*[st.sampled_from(FORMATS)] * 3))
    return options, (draw(st.integers(1, 3)), options["in_channels"], *size), layouts


def outputs_and_gradients(module, x, grad):
    x = x.detach().requires_grad_()
    y = module(x)
    return y, *torch.autograd.grad(y, (x, *module.parameters()), grad.to(y.dtype), materialize_grads=True)


def assert_matches_reference(module, x, grad_format=torch.contiguous_format):
    reference = copy.deepcopy(module).double()
    for part in reference.modules():
        if hasattr(part, "impl"):
            part.impl = "reference"
    grad = torch.randn(copy.deepcopy(reference)(x.double()).shape).contiguous(memory_format=grad_format)
    torch.use_deterministic_algorithms(True)  # new tensors start as NaN, which shows any unwritten cell
    try:
        with torch.no_grad():  # which may take another kernel; on a copy, since BatchNorm counts calls
            inferred = copy.deepcopy(module)(x)
        got = outputs_and_gradients(module, x, grad)
    finally:
        torch.use_deterministic_algorithms(False)
    expected = outputs_and_gradients(reference, x.double(), grad)
    for ours, theirs in zip((inferred, *got), (expected[0], *expected), strict=True):
        scale = max(1.0, theirs.abs().max().item())
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=3e-5 * scale)
    return reference


def check_comb(impl, options, shape, layouts):
    module = CombConv2d(**options, impl=impl).to(memory_format=layouts[1])
    x = torch.randn(shape).contiguous(memory_format=layouts[0])
    assert_matches_reference(module, x, layouts[2])
