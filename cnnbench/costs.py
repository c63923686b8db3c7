"""Exact operation counts and least memory traffic, from a layer's geometry alone."""

from dataclasses import dataclass

from cnnbench.records import Conv, Pass, Workload
from cnnbench_layers.geometry import Axis, ConvSpec, fused_axes, resolve_axes, separable_passes

Axes = tuple[Axis, Axis]


@dataclass(frozen=True)
class Cost:
    """Per image. Taps that fall on padding count, as they do in both papers."""

    input_macs: int  # convolution that reads the layer's input
    outputs: int
    inner_macs: int = 0  # convolution that reads an intermediate map
    sums: int = 0  # additions that the paper counts as MACs; they have no weights
    stored: int = 0  # elements that one stock operator writes and the next reads

    def macs(self, work: Workload, pass_name: Pass) -> int:
        if pass_name == "forward":
            return work.batch * (self.input_macs + self.inner_macs + self.sums)
        # The forward pass, the weight gradient, and the input gradient wherever something needs it.
        passes = 2 + work.input_grad
        return work.batch * (passes * self.input_macs + 3 * self.inner_macs + (passes - 1) * self.sums)

    def traffic(self, work: Workload, pass_name: Pass, params: int) -> int:
        """Elements that must be read or written at least once."""
        inputs = work.batch * work.conv.cin * work.size[0] * work.size[1]
        results = work.batch * (self.outputs + 2 * self.stored)
        if pass_name == "forward":
            return inputs + results + params
        return (2 + work.input_grad) * inputs + 2 * results + 3 * params


def axes_of(conv: Conv) -> Axes:
    return resolve_axes(conv.kernel, conv.stride, conv.padding, conv.dilation)


def output_size(axes: Axes, size: tuple[int, int]) -> tuple[int, int]:
    return axes[0].output(size[0]), axes[1].output(size[1])


def _dense(work: Workload, axes: Axes) -> Cost:
    conv, (height, width) = work.conv, output_size(axes, work.size)
    outputs = conv.cout * height * width
    return Cost(outputs * axes[0].kernel * axes[1].kernel * conv.cin // conv.groups, outputs)


def standard(work: Workload) -> Cost:
    return _dense(work, axes_of(work.conv))


def standard_then_pool(work: Workload) -> Cost:
    convolution, (height, width) = standard(work), output_size(axes_of(work.conv), work.size)
    return Cost(convolution.input_macs, work.conv.cout * (height // 2) * (width // 2), stored=convolution.outputs)


def comb(work: Workload) -> Cost:
    conv, axes = work.conv, axes_of(work.conv)
    height, width = output_size(axes, work.size)
    spec = ConvSpec(*axes, conv.groups, conv.interleave, conv.phase, 1)
    inputs = conv.cin // conv.groups
    macs = spec.convolved_positions(conv.cout, height, width) * conv.kernel[0] * conv.kernel[1] * inputs
    return Cost(macs, conv.cout * height * width, sums=conv.cin * height * width if inputs > 1 else 0)


def fused(work: Workload) -> Cost:
    return _dense(work, fused_axes(work.conv.kernel, work.conv.padding))


def separable(work: Workload, order: str, pools: bool) -> Cost:
    axes = fused_axes(work.conv.kernel, work.conv.padding) if pools else axes_of(work.conv)
    first, second = separable_passes(*axes, order)
    height, width = output_size(axes, work.size)
    outputs = work.conv.cout * height * width
    return Cost(_dense(work, first).input_macs, outputs, inner_macs=outputs * second[0].kernel * second[1].kernel)


def depthwise_pointwise(work: Workload) -> Cost:
    conv, (height, width) = work.conv, output_size(axes_of(work.conv), work.size)
    between = conv.cin * height * width
    return Cost(
        between * conv.kernel[0] * conv.kernel[1], conv.cout * height * width, between * conv.cout // conv.groups
    )


def strided(work: Workload) -> Cost:
    conv, outputs = work.conv, standard_then_pool(work).outputs
    return Cost(outputs * conv.kernel[0] * conv.kernel[1] * conv.cin // conv.groups, outputs)
