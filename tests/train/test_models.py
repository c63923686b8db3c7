import pytest
import torch

from cnnbench import models
from cnnbench.measure.counting import executed_macs
from cnnbench.records import Network
from cnnbench_layers import CombBlock, CombConv2d, FusedConvPool2d

CIFAR = (3, 32, 32)


@pytest.mark.parametrize(
    ("model", "standard", "comb"),
    [
        ("vgg11", 172_048_384, 95_726_592),
        ("vgg13", 247_545_856, 133_573_632),
        ("vgg16", 332_480_512, 176_067_584),
        ("vgg19", 417_415_168, 218_561_536),
    ],
)
def test_vgg_macs(model, standard, comb):
    assert [models.count_macs(Network(model, name), CIFAR, 100) for name in ("standard", "comb")] == [standard, comb]


def test_xception_macs():
    plain, comb, excited = (
        models.count_macs(Network(*network), CIFAR, 100)
        for network in (("xception",), ("xception", "comb"), ("se-xception",))
    )
    assert (round(plain / 1e6), round((plain - comb) / 1e6, 2), excited - plain) == (441, 3.16, 1_059_968)


SMALL = [Network("stack", name, 4, 8) for name in models.filters_for("stack")]
SMALL += [Network("se-xception", name, multiplier=0.03) for name in ("comb", "sep-vh")]


@pytest.mark.parametrize("network", SMALL, ids=lambda network: network.label)
def test_counts_equal_what_runs_and_every_filter_learns(network):
    model = models.build(network, CIFAR, 10)
    for module in model.modules():
        if isinstance(module, CombConv2d):
            module.impl = "torch"
    x = torch.randn(4, *CIFAR)
    assert executed_macs(lambda: model(x))[0] == 4 * sum(
        macs - sums for _, macs, sums in models.layer_macs(model, CIFAR)
    )
    model(x).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.dim() == 4)


@pytest.mark.parametrize(("depth", "pooled_after"), [(8, [2, 5]), (16, [5, 10])])
def test_stack_stages_and_alternating_phases(depth, pooled_after):
    model = models.skeleton(Network("stack", "comb", depth, 32, interleave=False, norm="post"), CIFAR, 10)
    blocks = [module for module in model.modules() if isinstance(module, CombBlock)]
    assert [(b.conv.phase, b.conv.interleave, b.norm) for b in blocks] == [(i % 2, False, "post") for i in range(depth)]
    assert [i for i, block in enumerate(model.features) if isinstance(block[-1], torch.nn.MaxPool2d)] == pooled_after


def test_a_fused_filter_takes_only_the_layers_that_pool():
    model = models.skeleton(Network("vgg16", "cs"), CIFAR, 100)
    assert sum(isinstance(module, FusedConvPool2d) for module in model.modules()) == 5
    assert not any(isinstance(module, torch.nn.MaxPool2d) for module in model.modules())


def test_the_rival_costs_the_same():
    comb = Network("stack", "comb", 8, 64)
    rival = models.equal_cost_rival(comb, CIFAR, 10)
    assert rival.filter == "standard"
    assert models.count_macs(rival, CIFAR, 10) == pytest.approx(models.count_macs(comb, CIFAR, 10), rel=0.01)
