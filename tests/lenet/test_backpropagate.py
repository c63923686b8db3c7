"""The launch that goes forward, through the loss and back must do what autograd does, or decline."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cnnbench.models.lenet import VARIANTS, LeNet
from cnnbench_layers import chain_ops, wiring
from cnnbench_layers.chain import TableChain
from cnnbench_layers.kernels.numba import compiling
from lenet import literal
from lenet.agreement import assert_near, perturbed


def examples(count: int) -> tuple[Tensor, Tensor]:
    return torch.randn(count, 1, 32, 32), torch.randint(10, (2 * count,))[::2]


@pytest.mark.parametrize(
    ("name", "batch", "threads", "smoothing"),
    [*((name, 19, 2, 0.1) for name in VARIANTS), ("cs", 1, 1, 0.0), ("cs", 67, 1, 1.0), ("cs", 67, 3, 0.0)],
)
def test_loss_and_gradients_match_the_definition(name: str, batch: int, threads: int, smoothing: float) -> None:
    torch.set_num_threads(threads)
    model, (x, labels) = perturbed(LeNet(name)), examples(batch)
    state = {key: value.double().requires_grad_() for key, value in model.state_dict().items()}
    exact = F.cross_entropy(literal.lenet(name, state, x.double()), labels, label_smoothing=smoothing)
    assert_near(model.backpropagate(x, labels, smoothing), exact)
    for parameter, expected in zip(model.parameters(), torch.autograd.grad(exact, list(state.values())), strict=True):
        assert_near(parameter.grad, expected)


def test_gradients_add_up_over_calls_and_over_uses_of_a_layer() -> None:
    layer, x, labels = nn.Linear(3, 3), torch.randn(5, 3), torch.randint(3, (5,))
    chain = TableChain({"first": layer, "again": layer})
    once = torch.autograd.grad(F.cross_entropy(layer(layer(x)), labels), layer.weight)[0]
    losses = [chain.backpropagate(x, labels) for _ in range(2)]
    assert torch.equal(*losses)
    assert_near(layer.weight.grad, 2 * once)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("logit", [1e4, -1e4, torch.inf, -torch.inf, torch.nan])
def test_extreme_logits_give_torchs_loss(logit: float, smoothing: float) -> None:
    """Training notices divergence by the loss."""
    model, x, labels = LeNet("cs"), examples(3)[0], torch.tensor([0, 1, 2])
    model.get_parameter("layers.N3.bias").data[5] = logit
    expected = F.cross_entropy(model(x), labels, label_smoothing=smoothing).detach()
    torch.testing.assert_close(model.backpropagate(x, labels, smoothing), expected, equal_nan=True)


def ignore(*_: Any) -> None:
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: model.register_forward_hook(ignore),
        lambda model, x: model.layers.register_full_backward_hook(ignore),
        lambda model, x: model.layers.N1.register_forward_pre_hook(ignore),
        lambda model, x: model.layers.N1.weight.register_hook(ignore),
        lambda model, x: model.layers.N1.bias.register_post_accumulate_grad_hook(ignore),
        lambda model, x: model.layers.N1.requires_grad_(False),
        lambda model, x: setattr(model.layers.N3, "weight", nn.Parameter(torch.randn(50, 10).T)),
        lambda model, x: setattr(model.layers, "impl", "torch"),
        lambda model, x: setattr(model, "forward", ignore),
        lambda model, x: setattr(model.layers, "__class__", type("Other", (TableChain,), {"forward": ignore})),
        lambda model, x: x.requires_grad_(),
    ],
)
def test_it_declines_what_autograd_must_do(change: Callable[[LeNet, Tensor], object]) -> None:
    model, (x, labels) = LeNet("cs"), examples(2)
    change(model, x)
    assert model.backpropagate(x, labels) is None
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, lambda: torch.autocast("cpu"), lambda: nn.modules.module.register_module_forward_hook(ignore)],
)
def test_it_declines_under_global_modes(mode: Callable[[], Any]) -> None:
    with mode():
        assert LeNet("cs").backpropagate(*examples(2)) is None


@pytest.mark.parametrize(
    ("count", "labels", "smoothing", "cause"),
    [
        (2, torch.tensor([0, 10]), 0.0, "from 0 to 9, and these are from 0 to 10"),
        (2, torch.tensor([-100, 1]), 0.0, "from 0 to 9"),
        (2, torch.tensor([0]), 0.0, "for each"),
        (2, torch.tensor([0, 1], dtype=torch.int32), 0.0, "int64"),
        (0, torch.zeros(0, dtype=torch.int64), 0.0, "one or more images"),
        (2, torch.tensor([0, 1]), 1.5, "smoothing"),
    ],
)
def test_bad_arguments_never_reach_the_kernel(count: int, labels: Tensor, smoothing: float, cause: str) -> None:
    with pytest.raises((ValueError, IndexError), match=cause):
        LeNet("cs").backpropagate(examples(count)[0], labels, smoothing)


def test_flops_equal_autograds() -> None:
    model, (x, labels) = LeNet("cs"), examples(3)
    chain, parameters = model.layers._kernel_call(x)
    with FlopCounterMode(display=False) as together, torch.no_grad():
        chain_ops.table_chain_loss(x, labels, parameters, chain, 0.0)
    with FlopCounterMode(display=False) as apart:
        F.cross_entropy(model(x), labels).backward()
    assert together.get_total_flops() == apart.get_total_flops() > 0


def test_new_batch_sizes_compile_and_cache_nothing() -> None:
    model = LeNet("cs")
    model.backpropagate(*examples(1))
    caches = wiring.encode, wiring.decode, chain_ops._launcher
    before = len(compiling._compiled), [cache.cache_info().misses for cache in caches]
    for batch in range(2, 70):
        model.backpropagate(*examples(batch))
        model(examples(batch)[0]).sum().backward()
    assert (len(compiling._compiled), [cache.cache_info().misses for cache in caches]) == before
