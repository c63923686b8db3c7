"""A layer's second call skips every decision of its first, and must still notice whatever changed."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import parametrizations, parametrize

from cnnbench_layers import CombConv2d, FusedConvPool2d, SpatialSeparableConv2d, eager
from cnnbench_layers.choice import UnsupportedCall
from cnnbench_layers.kernels.numba import convolution, separable
from cnnbench_layers.replay import Replay, fresh, note_launch
from comb_checks import FORMATS, Operators, assert_matches_reference, outputs_and_gradients

KINDS = (CombConv2d, FusedConvPool2d, SpatialSeparableConv2d)


@pytest.fixture(params=KINDS)
def layer(request):
    eager.prepared.cache_clear()
    module = request.param(20, 20, 3, padding=1)
    assert_matches_reference(module, image())
    return module


def image():
    return torch.randn(2, 20, 8, 8)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_a_repeated_call_only_launches(layer, memory_format, monkeypatch):
    x = image().contiguous(memory_format=memory_format)
    grad = torch.randn_like(layer(x))
    first = outputs_and_gradients(layer, x, grad)
    for backend in (convolution, separable):
        monkeypatch.delattr(backend, "forward")
        monkeypatch.delattr(backend, "backward")
    for ours, expected in zip(outputs_and_gradients(layer, x, grad), first, strict=True):
        assert torch.equal(ours, expected)
        assert ours.stride() == expected.stride()
        assert ours.data_ptr() != expected.data_ptr()


def test_other_values_and_strides(layer):
    for parameter in layer.parameters():
        parameter.data = torch.randn_like(parameter)
    views = torch.randn(2, 20, 8, 16)[..., ::2], image().transpose(2, 3), image()[:1].expand(2, -1, -1, -1)
    for x in (image(), *views, *views, torch._neg_view(image())):
        assert_matches_reference(layer, x)


@pytest.mark.parametrize("change", [{"phase": 1}, {"interleave": False}, {"uniform": "mean"}, {"bias": None}])
def test_changed_attributes(change):
    module = CombConv2d(20, 6, 3)
    assert_matches_reference(module, image())
    for name, value in change.items():
        setattr(module, name, value)
    assert_matches_reference(module, image())


def test_a_parameter_that_no_longer_fits_is_refused(layer):
    layer.impl = "numba"
    layer(image())
    for change in (torch.Tensor.double, lambda weight: weight[:, :5]):
        changed = copy.deepcopy(layer)
        weight = next(changed.parameters())
        weight.data = change(weight.data)
        with pytest.raises(UnsupportedCall):
            changed(image())


def test_watchers_and_autocast_still_apply(layer):
    with Operators() as seen:
        layer(image())
    assert any(name.startswith("cnnbench::") for name in seen.names)
    with torch.autocast("cpu"):
        assert layer(image()).dtype == torch.bfloat16


def test_operands_that_were_one_tensor_the_first_time():
    eager.prepared.cache_clear()
    tied, module = (SpatialSeparableConv2d(20, 20, 3) for _ in range(2))
    tied.second_bias = tied.first_bias
    assert_matches_reference(tied, image())
    assert_matches_reference(module, image())


def test_a_parametrisation_runs_once_a_call(layer):
    name, calls, identity = next(layer.named_parameters())[0], [], torch.nn.Identity()
    parametrize.register_parametrization(layer, name, identity)
    identity.register_forward_hook(lambda *_: calls.append(None))
    for x in (image(), image(), image()[0]):
        layer(x)
    assert len(calls) == 3


def test_parameters_can_still_be_swapped(layer):
    for parameter in layer.parameters():
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.randn_like(parameter)))
    assert_matches_reference(layer, image())


@pytest.mark.parametrize("wrap", [lambda module: module, parametrizations.weight_norm])
def test_nothing_is_kept_alive(wrap):
    eager.prepared.cache_clear()
    module, x = wrap(CombConv2d(4, 4, 3)), torch.randn(1, 4, 5, 5, requires_grad=True)
    y = module(x)
    y.backward(torch.ones_like(y))
    references = [weakref.ref(each) for each in (module, module.bias, x, y, x.grad)]
    del module, x, y
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_from_several_threads(layer):
    inputs, layer = [torch.randn(3, 20, 9, 9) for _ in range(32)], layer.requires_grad_(False)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(layer, inputs))
    assert all(torch.equal(y, layer(x)) for x, y in zip(inputs, outputs, strict=True))


def test_a_replay_frees_each_intermediate_after_its_last_use():
    written, alive = [], []

    def add_one(target, source):
        note_launch(add_one, (target, source))
        written.append(weakref.ref(torch.add(source, 1, out=target)))
        alive.append(sum(reference() is not None for reference in written))

    def chain(x):
        for _ in range(4):
            add_one(y := fresh(torch.empty(1)), x)
            x = y
        return x

    replay = Replay(chain)
    assert [replay(torch.tensor([start])).item() for start in (0.0, 10.0)] == [4, 14]
    assert alive == [1, 2, 2, 2] * 2
