"""The figures of Li, Zhou, Huo and Kung, "Comb Convolution for Efficient Convolutional Architecture"."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from cnnbench import claims, models, printed
from cnnbench.models.plain import VGG_HIDDEN, VGG_WIDTHS
from cnnbench.papers import probes
from cnnbench.papers.comparison import Cause, Comparison, Section
from cnnbench.records import Network
from cnnbench_layers import CombConv2d

PAPER = "Li et al."
SHAPE, CLASSES = (3, 32, 32), 100
FIELD_LAYERS = 8


def sections() -> list[Section]:
    return [
        Section(f"{PAPER}, Section 3.1: MACs saved in %, the formula against a count", "layer", list(_reductions())),
        Section(f"{PAPER}, Section 3.2: model capacity", "figure", *_capacity()),
        Section(
            f"{PAPER}, Fig. 1: input pixels seen after {FIELD_LAYERS} 3x3 layers",
            "unit",
            list(_fields()),
            ["The paper prints no number, but says that the field equals a standard stack's."],
        ),
        Section(f"{PAPER}, Table 2: millions of MACs", "network", list(_vggs())),
        Section(f"{PAPER}, Table 3: millions of MACs", "network", list(_xceptions())),
        Section(
            f"{PAPER} against their own tables",
            "abstract",
            list(_contradictions()),
            ["The paper claims a speed boost but reports no timing."],
        ),
    ]


def _reduction(kernel: int, channels: int, side: int, interleave: bool) -> Comparison:
    def percent_saved(convolved: float) -> float:
        """Per input channel, which scales both counts alike: the convolved outputs, and one sum per pixel."""
        return 100 * (1 - (convolved * kernel**2 + side**2) / (channels * side**2 * kernel**2))

    mask = probes.convolved(channels, (side, side), interleave)
    return Comparison(
        f"K={kernel}, C={channels}, {side}x{side}" + ("" if interleave else ", not interleaved"),
        100 * claims.comb_reduction(kernel**2, channels),
        percent_saved(int(mask.sum())),
        2,
        "The formula convolves exactly half of the outputs, and an odd map has no exact half.",
        Cause(percent_saved(mask.numel() / 2)) if side % 2 else None,
    )


def _reductions() -> Iterator[Comparison]:
    for layer in ((3, 64, 32, True), (3, 512, 2, True), (5, 16, 28, True), (3, 64, 7, True), (3, 64, 7, False)):
        yield _reduction(*layer)


def _capacity() -> tuple[list[Comparison], list[str]]:
    standard, comb = (int(probes.matrix((4, 4), 3, phase).count_nonzero()) for phase in (None, 0))
    layers = nn.Conv2d(64, 64, 3, padding=1), CombConv2d(64, 64, 3, padding=1, impl="torch")
    weights = [sum(parameter.numel() for parameter in layer.parameters()) for layer in layers]
    outputs = [layer(torch.zeros(1, 64, 32, 32)).numel() for layer in layers]
    rows = [
        Comparison(f"non-zeros, 3x3 on 4x4 (standard: {standard})", printed.COMB_MATRIX_NONZEROS, comb),
        Comparison("weights saved, K=3, C=64", 0, weights[0] - weights[1]),
    ]
    memory = (
        f"Section 4.3 recommends comb where memory is tight. On 32x32 this layer has {weights[1]:,} weights and "
        f"{outputs[1]:,} outputs; the standard one has {weights[0]:,} and {outputs[0]:,}."
    )
    return rows, [memory]


def _fields() -> Iterator[Comparison]:
    def seen(masks: probes.Masks | None, uniform_unit: bool) -> int:
        return probes.pixels_seen(probes.influence(masks, uniform_unit, FIELD_LAYERS)[-1])

    standard = seen(None, False)
    reasons = {
        True: "A uniform unit reads one pixel of the layer below, so its field is one layer behind.",
        False: "With alternating masks alone, some paths into a unit pass through uniform units and stop widening.",
    }
    for interleave, reason in reasons.items():
        for kind in ("convolved", "uniform"):
            ours = seen(probes.Masks(interleave, alternate=True), kind == "uniform")
            yield Comparison(f"{kind}, {'' if interleave else 'not '}interleaved", standard, ours, reason=reason)


class _Count(NamedTuple):
    """In millions of MACs."""

    total: float
    sums: float  # of the uniform mapping


@functools.cache
def _count(network: Network) -> _Count:
    layers = models.layer_macs(models.skeleton(network, SHAPE, CLASSES), SHAPE)
    return _Count(sum(macs for _, macs, _ in layers) / 1e6, sum(sums for _, _, sums in layers) / 1e6)


def _by_convention(network: Network) -> float:
    count = _count(network)
    return count.total - count.sums - VGG_WIDTHS[-1] * VGG_HIDDEN / 1e6


def _printed_macs(network: Network) -> float:
    macs = printed.PRINTED[network].mega_macs
    assert macs is not None
    return macs


def _vggs() -> Iterator[Comparison]:
    for network in printed.VGG:
        reason = "The paper's way, inferred from its figures, leaves out the 512-4096 layer and the uniform mapping."
        cause = Cause(_by_convention(network))
        if network.model == "vgg19":
            # VGG-19 is VGG-16 with three more convolutions. The same three again make 19.
            three_more = cause.value - _by_convention(dataclasses.replace(network, model="vgg16"))
            standard, comb = (_by_convention(Network("vgg19", name)) for name in ("standard", "comb"))
            reason = (
                "The printed counts fit a network of 19 convolutions, and VGG-19 has 16. With 16, the paper's "
                f"convention gives {standard:.2f} and {comb:.2f}."
            )
            cause = Cause(cause.value + three_more, mistake=True)
        yield Comparison(network.label, _printed_macs(network), _count(network).total, 2, reason, cause)


def _xceptions() -> Iterator[Comparison]:
    def difference(name: str, larger: Network, smaller: Network) -> Comparison:
        ours = _count(larger).total - _count(smaller).total
        return Comparison(name, _printed_macs(larger) - _printed_macs(smaller), ours, 2, reason)

    reason = (
        "The paper does not give its strides for CIFAR. Ours has stride 1 in the stem and "
        "the exit flow, and neither the true count nor Table 2's convention gives the printed figures."
    )
    for network in printed.XCEPTION:
        yield Comparison(network.label, _printed_macs(network), _count(network).total, 2, reason)
    yield difference("saved by comb", Network("xception"), Network("xception", "comb"))
    yield difference("added by the SE blocks", Network("se-xception"), Network("xception"))


def _contradictions() -> Iterator[Comparison]:
    reason = (
        'The abstract promises 50% fewer FLOPs "while still maintaining the accuracy". Ours is from Tables 2 and 3.'
    )
    for network, figures in (printed.VGG | printed.XCEPTION).items():
        if network.filter != "comb":
            continue
        if network in printed.VGG:
            lost = figures.test_error - printed.VGG[network.baseline].test_error
            yield Comparison(f"{network.model}: points of accuracy lost", 0, lost, 1, reason, from_the_paper=True)
        else:
            saved = 100 * (1 - _printed_macs(network) / _printed_macs(network.baseline))
            name = f"{network.model}: MACs saved in %"
            yield Comparison(name, printed.COMB_ABSTRACT_REDUCTION, saved, 1, reason, from_the_paper=True)
