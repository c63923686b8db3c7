import copy
import pickle

import pytest
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from cnnbench.models.lenet import VARIANTS, LeNet
from cnnbench_layers import UnsupportedCall
from lenet import literal
from lenet.agreement import assert_near, assert_same_function, perturbed

COUNTS = {
    "standard": (14_408, 205_850),
    "cs": (14_762, 82_586),
    "sep-hv": (13_814, 92_150),
    "sep-vh": (13_814, 92_150),
    "cs-sep-hv": (13_829, 51_284),
    "cs-sep-vh": (13_829, 51_284),
}


def images(count: int, requires_grad: bool = False) -> Tensor:
    return torch.randn(count, 1, 32, 32, requires_grad=requires_grad)


def stock_twin(model: LeNet) -> LeNet:
    twin = LeNet(model.filter, "torch")
    twin.load_state_dict(model.state_dict())
    return twin.double()


@pytest.mark.parametrize("name", VARIANTS)
def test_counts_are_the_papers(name: str) -> None:
    model = LeNet(name)
    assert (sum(p.numel() for p in model.parameters()), model.macs) == COUNTS[name]


@pytest.mark.parametrize("impl", ["torch", "numba"])
@pytest.mark.parametrize("name", VARIANTS)
def test_outputs_and_gradients_match_the_definition(name: str, impl: str) -> None:
    model, x = perturbed(LeNet(name, impl)), images(19, requires_grad=True)
    assert model.implementation(x) == impl
    state = {key: value.double().requires_grad_() for key, value in model.state_dict().items()}
    exact = literal.lenet(name, state, x.double())
    assert_same_function(model(x), [x, *model.parameters()], exact, [x, *state.values()])
    with torch.no_grad():
        assert_near(model(x), exact)


@pytest.mark.parametrize(("batch", "threads"), [(1, 1), (16, 2), (67, 1), (67, 3)])
def test_any_batch_and_thread_count(batch: int, threads: int) -> None:
    model, x = perturbed(LeNet("cs", "numba")), images(2 * batch)[::2].transpose(2, 3)
    twin = stock_twin(model)
    torch.set_num_threads(threads)
    y = model(x)
    assert_same_function(y, list(model.parameters()), twin(x.double()), list(twin.parameters()))


@pytest.mark.parametrize("impl", ["torch", "numba"])
def test_an_empty_batch_has_zero_gradients(impl: str) -> None:
    model = LeNet("cs", impl)
    y = model(images(0))
    assert y.shape == (0, 10)
    assert not any(grad.any() for grad in torch.autograd.grad(y.sum(), list(model.parameters())))


def test_repeated_steps_give_identical_bits() -> None:
    torch.set_num_threads(2)
    model, x = LeNet("cs", "numba"), images(128)
    first, *others = (torch.autograd.grad(model(x).square().sum(), list(model.parameters())) for _ in range(8))
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_frozen_parameters_get_no_gradient() -> None:
    model, x = LeNet("cs", "numba").requires_grad_(False), images(3, requires_grad=True)
    assert_same_function(model(x), [x], stock_twin(model)(x.double()), [x])
    model.get_parameter("layers.N2.bias").requires_grad_()
    model(x).sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["layers.N2.bias"]


def test_second_derivatives() -> None:
    model, x = perturbed(LeNet("standard", "numba")), images(2, requires_grad=True)
    twin = stock_twin(model)
    ours, exact = (torch.autograd.grad(y.square().sum(), x, create_graph=True)[0] for y in (model(x), twin(x.double())))
    assert_same_function(ours, list(model.parameters()), exact, list(twin.parameters()))


def test_a_nan_reaches_only_its_own_image() -> None:
    x = images(3)
    x[1, 0, 9, 9] = torch.nan
    assert LeNet("cs", "numba")(x).isnan().all(1).tolist() == [False, True, False]


def test_flops_count_existing_connections() -> None:
    model, first_layer = LeNet("standard", "numba"), 6 * 28 * 28 * 25
    for needs_input in (False, True):
        with FlopCounterMode(display=False) as counter:
            model(images(3, needs_input)).sum().backward()
        assert counter.get_total_flops() == 2 * 3 * (3 * 205_850 - (0 if needs_input else first_layer))


def test_auto_takes_the_kernels_only_where_they_serve() -> None:
    model, x = LeNet("cs"), images(2)
    assert model.implementation(x) == "numba"
    with torch.autocast("cpu"):
        assert model(x).dtype == torch.bfloat16
    assert model.double().implementation(x.double()) == "torch"
    with torch.device("meta"):
        assert LeNet("sep-hv", classes=7)(images(2)).shape == (2, 7)
    with pytest.raises(UnsupportedCall, match="float32"):
        LeNet("cs", "numba").double()(x.double())


def test_bad_arguments_are_named() -> None:
    with pytest.raises(ValueError, match="cs-sep-vh, not 'comb'"):
        LeNet("comb")
    with pytest.raises(ValueError, match="impl"):
        LeNet("cs", "triton")
    with pytest.raises(ValueError, match=r"\(2, 1, 28, 28\)"):
        LeNet("cs")(torch.zeros(2, 1, 28, 28))


def test_copies_compute_the_same() -> None:
    model, x = LeNet("cs"), images(2)
    expected = model(x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), expected)


def test_weights_are_scaled_by_the_sparse_fan_in() -> None:
    weight = LeNet("standard").get_parameter("layers.N1.weight")
    for kernels, fan_in in ((weight[:30], 25), (weight[30:], 50)):
        assert kernels.abs().max().item() == pytest.approx((3 / fan_in) ** 0.5, rel=0.02)


def test_feature_maps_carry_the_papers_names() -> None:
    model = LeNet("sep-hv")
    maps = model.feature_maps(images(2))
    assert {name: tuple(value.shape[1:]) for name, value in maps.items()} == {
        "input": (1, 32, 32),
        "Ch1": (6, 32, 28),
        "Cv1": (6, 28, 28),
        "S1": (6, 14, 14),
        "Ch2": (15, 14, 10),
        "Cv2": (15, 10, 10),
        "S2": (15, 5, 5),
    }
    assert_near(maps["S1"], torch.nn.functional.avg_pool2d(maps["Cv1"], 2).tanh())


@pytest.mark.parametrize(("name", "result"), [("standard", "cs"), ("sep-hv", "cs-sep-hv"), ("sep-vh", "cs-sep-vh")])
def test_fusing_keeps_the_predictions(name: str, result: str) -> None:
    model, x = perturbed(LeNet(name).double()), images(3).double()
    random_state = torch.get_rng_state()
    fused = model.fused()
    assert fused.filter == result
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(fused(x), model(x), rtol=0, atol=1e-12)
    with pytest.raises(ValueError, match="already fused"):
        fused.fused()
