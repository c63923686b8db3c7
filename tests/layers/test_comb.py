import copy
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from torch import nn

from cnnbench_layers import CombConv2d, UnsupportedCall
from comb_checks import FORMATS, Operators, assert_matches_reference, check_comb, comb_calls

IMPLS = ["reference", "torch", "numba", "auto"]


@pytest.mark.parametrize("impl", ["torch", "numba"])
@settings(max_examples=150)
@given(call=comb_calls())
def test_matches_reference(impl, call):
    check_comb(impl, *call)


@pytest.mark.parametrize(
    ("impl", "convolutions", "kernels"), [("reference", 1, 0), ("torch", 4, 0), ("numba", 0, 1), ("auto", 0, 1)]
)
def test_the_named_implementation_runs(impl, convolutions, kernels):
    module, x = CombConv2d(32, 32, 3, padding=1, impl=impl), torch.randn(2, 32, 8, 8)
    with Operators() as ran:
        module(x).sum().backward()
    assert ran.names.count("aten::convolution") == ran.names.count("aten::convolution_backward") == convolutions
    assert ran.names.count("cnnbench::comb_conv2d") == ran.names.count("cnnbench::comb_conv2d_backward") == kernels
    assert module.implementation(x) == impl.replace("auto", "numba")


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("input_format", FORMATS)
@pytest.mark.parametrize("weight_format", FORMATS)
def test_result_has_conv2ds_layout(impl, input_format, weight_format):
    x = torch.randn(2, 4, 6, 7).contiguous(memory_format=input_format)
    ours, theirs = (m.to(memory_format=weight_format) for m in (CombConv2d(4, 6, 3, impl=impl), nn.Conv2d(4, 6, 3)))
    assert ours(x).stride() == theirs(x).stride()


@pytest.mark.parametrize("impl", IMPLS)
def test_unbatched_empty_and_strided_inputs(impl):
    module, x = CombConv2d(4, 6, 3, padding=1, impl=impl), torch.randn(2, 8, 9, 10)[:, ::2, 1:, ::2]
    assert_matches_reference(module, x)
    assert_matches_reference(module, x[:1].expand(3, -1, -1, -1))
    torch.testing.assert_close(module(x[0]), module(x)[0])
    empty = module(x[:0])
    empty.sum().backward()
    assert empty.shape == (0, 6, 8, 5)
    assert not module.weight.grad.any()


@pytest.mark.parametrize("frozen", [("weight",), ("bias",), ("weight", "bias")])
def test_only_needed_gradients_are_computed(frozen):
    module, x = CombConv2d(4, 6, 3, impl="numba"), torch.randn(2, 4, 6, 6, requires_grad=True)
    whole = copy.deepcopy(module)
    whole(x).sum().backward()
    for name in frozen:
        getattr(module, name).requires_grad_(False)
    module(x).sum().backward()
    for name, parameter in module.named_parameters():
        assert parameter.grad is None if name in frozen else torch.equal(parameter.grad, getattr(whole, name).grad)


def test_is_no_conv2d_but_loads_its_state():
    module, dense = CombConv2d(4, 6, (3, 2), groups=2), nn.Conv2d(4, 6, (3, 2), groups=2)
    module.load_state_dict(dense.state_dict())
    assert torch.equal(module.weight, dense.weight)
    assert not isinstance(module, nn.Conv2d)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3}, "divisible by groups"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"stride": 1.5}, "stride must be an integer"),
        ({"padding": -1}, "padding must be at least 0"),
        ({"padding": "full"}, "'same', 'valid' or a number"),
        ({"padding": "same", "stride": 2}, "needs stride 1"),
        ({"impl": "cuda"}, "impl must be one of"),
        ({"uniform": "sum"}, "uniform must be one of"),
        ({"phase": 2}, "phase must be 0 or 1"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        CombConv2d(4, 4, 3, **options)


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 2, 4, 4), "effective size 5x5"), ((1, 3, 9, 9), "2 input channels"), ((9, 9), "4-D")]
)
def test_bad_inputs_are_named(shape, message):
    with pytest.raises(RuntimeError, match=message):
        CombConv2d(2, 2, 3, dilation=2)(torch.randn(shape))


def test_a_named_kernel_refuses_what_auto_serves():
    module, x = CombConv2d(4, 4, 3, dtype=torch.float64), torch.randn(1, 4, 5, 5, dtype=torch.float64)
    assert module(x).dtype == torch.float64
    module.impl = "numba"
    with pytest.raises(UnsupportedCall, match="float32"):
        module(x)
    module.float().weight.data = torch.randn(4, 2, 3, 3)
    with pytest.raises(UnsupportedCall, match="does not fit"):
        module(x.float())


def test_auto_serves_transforms_autocast_and_meta():
    module, x = CombConv2d(4, 6, 3), torch.randn(3, 2, 4, 6, 6)
    torch.testing.assert_close(torch.vmap(module)(x), torch.stack([module(each) for each in x]))
    _, tangent = torch.func.jvp(module, (x[0],), (x[1],))
    torch.testing.assert_close(tangent, module(x[0] + x[1]) - module(x[0]))
    with torch.autocast("cpu", torch.bfloat16):
        assert module(x[0]).dtype == torch.bfloat16
    assert copy.deepcopy(module).to("meta")(x[0].to("meta")).shape == (2, 6, 4, 4)
    assert torch.equal(pickle.loads(pickle.dumps(module))(x[0]), module(x[0]))


@pytest.mark.parametrize("impl", ["auto", "torch"])
def test_a_float16_sum_does_not_overflow(impl):
    assert CombConv2d(512, 512, 1, impl=impl).half()(torch.full((1, 512, 2, 2), 150.0).half()).isfinite().all()


def test_second_derivatives():
    module, x = CombConv2d(4, 4, 3, padding=1), torch.randn(2, 4, 5, 5, requires_grad=True)
    results = []
    for module.impl in ("numba", "reference"):
        gradients = torch.autograd.grad(module(module(x)).tanh().sum(), (x, module.weight), create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in gradients), (x, module.weight)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_compiles_to_one_graph_around_the_kernel(memory_format):
    module, x = CombConv2d(4, 6, 3, padding=1), torch.randn(2, 4, 5, 6).contiguous(memory_format=memory_format)
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))
    operands = x.requires_grad_(), module.weight, module.bias, module.spec.flatten(), "numba"
    torch.library.opcheck(torch.ops.cnnbench.comb_conv2d, operands)


def test_importing_and_running_changes_no_setting():
    script = """
import os, sys, torch
torch.set_num_threads(1)
def state():
    return torch.get_num_threads(), dict(os.environ), torch.backends.cudnn.benchmark, torch.is_grad_enabled()
before = state()
import cnnbench_layers
assert "numba" not in sys.modules and "cnnbench" not in sys.modules
cnnbench_layers.CombConv2d(32, 32, 3, impl="numba")(torch.randn(2, 32, 16, 16))
import numba
assert state() == before and not numba.config.CACHE_DIR
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("impl", ["torch", "reference"])
@pytest.mark.parametrize(
    ("arguments", "shape"), [((1, 96, 1, 2), (3, 1, 126, 126)), ((1, 33, (1, 3), (1, 2)), (3, 1, 9, 4))]
)
def test_shapes_that_break_the_stock_operator_channels_last(impl, arguments, shape):
    module = CombConv2d(*arguments, impl=impl).to(memory_format=torch.channels_last)
    assert_matches_reference(module, torch.randn(shape).clone(memory_format=torch.channels_last), torch.channels_last)


def test_lazy_tensors_go_through_the_dispatcher():
    module, x = CombConv2d(4, 6, 3, impl="numba"), torch.randn(2, 4, 6, 6, requires_grad=True)
    torch.testing.assert_close(module(x._neg_view()), module(-x))
    assert not torch.autograd.grad(module(x).sgn().sum(), x)[0].any()  # that gradient has no memory
